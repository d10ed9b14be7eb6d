//! The network tests that `fabrun check` needs no other program for.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, timeout, timeout_at};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(4);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const WINDOW: Duration = Duration::from_millis(300);
const BUFFER_BYTES: usize = 256 * 1024;

#[derive(Debug, clap::Subcommand)]
pub enum Probe {
    /// Keep the job alive, for the commands that arrive over its SSH.
    Hold,
    /// Print one line for each of these jobs' SSH servers: `ok`, or why it does not answer.
    Reach { peers: Vec<SocketAddr> },
    /// Print what is missing of the verbs library, if anything.
    Verbs,
    /// Stream to a peer and from it, and print the bytes and the microseconds of what was received.
    Stream {
        address: SocketAddr,
        #[arg(long)]
        listen: bool,
    },
}

pub async fn run(probe: Probe) -> Result<()> {
    match probe {
        Probe::Hold => std::future::pending().await,
        Probe::Verbs => {
            fabrun_host::inventory::verbs::missing().iter().for_each(|what| println!("missing {what}"))
        }
        Probe::Reach { peers } => {
            for answer in futures_util::future::join_all(peers.into_iter().map(check_greeting)).await {
                println!("{}", answer.map_or_else(|error| error.to_string(), |()| "ok".into()));
            }
        }
        Probe::Stream { address, listen } => {
            let (outgoing, incoming) = timeout(CONNECT_TIMEOUT, connect_pair(address, listen))
                .await
                .context("the peer did not connect")??;
            // One way at a time, since a link may be slow in only one.
            let (bytes, took) = if listen {
                (receive(incoming).await?, send(outgoing).await).0
            } else {
                (send(outgoing).await, receive(incoming).await?).1
            };
            println!("{bytes} {}", took.as_micros());
        }
    }
    Ok(())
}

async fn check_greeting(peer: SocketAddr) -> Result<()> {
    let greeting = async { TcpStream::connect(peer).await?.read_u8().await };
    Ok(timeout(ANSWER_TIMEOUT, greeting).await.ok().context("no answer")?.map(drop)?)
}

/// A connection to send on, and one to receive on.
async fn connect_pair(address: SocketAddr, listen: bool) -> Result<(TcpStream, TcpStream)> {
    if listen {
        let listener = TcpListener::bind(address).await?;
        let incoming = listener.accept().await?.0;
        return Ok((listener.accept().await?.0, incoming));
    }
    loop {
        match TcpStream::connect(address).await {
            Ok(outgoing) => return Ok((outgoing, TcpStream::connect(address).await?)),
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionRefused => {
                tokio::time::sleep(Duration::from_millis(10)).await
            }
            Err(error) => return Err(error.into()),
        }
    }
}

/// Until the receiver has had enough, and hangs up.
async fn send(mut stream: TcpStream) {
    let buffer = vec![0; BUFFER_BYTES];
    let _ = timeout(CONNECT_TIMEOUT, async { while stream.write_all(&buffer).await.is_ok() {} }).await;
}

async fn receive(mut stream: TcpStream) -> Result<(u64, Duration)> {
    let (mut buffer, mut bytes) = (vec![0; BUFFER_BYTES], 0);
    timeout(CONNECT_TIMEOUT, stream.read_u8()).await.context("the peer sent nothing")??;
    let start = Instant::now();
    while start.elapsed() < WINDOW {
        let Ok(length) = timeout_at(start + WINDOW, stream.read(&mut buffer)).await else { break };
        bytes += Some(length? as u64).filter(|length| *length > 0).context("the peer hung up")?;
    }
    Ok((bytes, start.elapsed()))
}
