//! The connections over which rank 0 calls the roll.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use fabrun_plan::recovery::peer_heartbeat::{Answer, Call};
use fabrun_protocol::frame;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::timeout;

/// After a partition, a new connection is quicker than an old one's back-off.
const SILENCE: Duration = Duration::from_secs(3);

/// Both ends are the same release, so this needs no version.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Word {
    pub call: Option<Call>,
    pub answer: Option<Answer>,
    /// Passes a preemption notice on, since saving a checkpoint takes every rank.
    pub is_warned: bool,
    /// Passes on that the gang has ended, so that no node bills for ever while the server is away.
    pub has_ended: bool,
}

pub type Line = mpsc::UnboundedSender<Word>;

pub enum Event {
    Opened(u32, Line),
    Heard(u32, Word),
}

/// Takes the ranks that know `password`, each of which then gives its number.
pub async fn accept(listener: TcpListener, password: String, events: mpsc::UnboundedSender<Event>) {
    loop {
        let Ok((mut stream, _)) = listener.accept().await else {
            tokio::time::sleep(SILENCE).await;
            continue;
        };
        let (password, events) = (password.clone(), events.clone());
        tokio::spawn(async move {
            let mut given = vec![0; password.len()];
            let rank =
                timeout(SILENCE, async { stream.read_exact(&mut given).await.and(stream.read_u32().await) })
                    .await??;
            if fabrun_host::digest::of_bytes(&given) == fabrun_host::digest::of_bytes(password.as_bytes()) {
                let (line, words) = mpsc::unbounded_channel();
                let _ = events.send(Event::Opened(rank, line));
                carry(stream, rank, words, events).await?;
            }
            io::Result::Ok(())
        });
    }
}

/// The line is closed again if rank 0 cannot be reached.
pub fn open(address: SocketAddr, password: &str, rank: u32, events: mpsc::UnboundedSender<Event>) -> Line {
    let ((line, words), greeting) =
        (mpsc::unbounded_channel(), [password.as_bytes(), &rank.to_be_bytes()].concat());
    tokio::spawn(async move {
        let mut stream = timeout(SILENCE, TcpStream::connect(address)).await??;
        stream.write_all(&greeting).await?;
        carry(stream, 0, words, events).await
    });
    line
}

async fn carry(
    stream: TcpStream,
    peer: u32,
    mut words: mpsc::UnboundedReceiver<Word>,
    events: mpsc::UnboundedSender<Event>,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let (reader, mut writer) = stream.into_split();
    let speak = async {
        while let Some(word) = words.recv().await {
            frame::write(&mut writer, &word, &[]).await?;
        }
        // Closing with words unread would reset the connection, and might lose the last one sent.
        writer.shutdown().await?;
        std::future::pending().await
    };
    let listen = async {
        let mut frames = frame::Reader::new(reader);
        while let Some((word, _)) = timeout(SILENCE, frames.next()).await?? {
            let _ = events.send(Event::Heard(peer, word));
        }
        Ok(())
    };
    tokio::select! {
        result = speak => result,
        result = listen => result,
    }
}
