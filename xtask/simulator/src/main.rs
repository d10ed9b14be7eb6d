//! Simulated nodes, for measuring one server that holds thousands. Its Rust API is internal.
//!
//! `simulator SOCKET` plays all the nodes. Under the name `ssh`, with that path in `SIMULATOR_SOCKET`, it
//! hands its standard input to that process and exits, so the server runs unchanged and no `ssh` stays.
//! `simulator core NODES` measures the control core alone.

mod core;
mod hardware;
mod node;

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixDatagram, UnixStream};

use anyhow::{Context, Result};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

fn main() -> Result<()> {
    let words: Vec<_> = std::env::args().collect();
    match &words[..] {
        [name, first, ..] if name.ends_with("ssh") && first == "-G" => Ok(()),
        [name, .., host, _shell] if name.ends_with("ssh") => hand_over(host),
        [_, socket] => play(socket),
        [_, mode, nodes] if mode == "core" => core::measure(nodes.parse()?),
        _ => anyhow::bail!("usage: simulator SOCKET, or simulator core NODES"),
    }
}

fn hand_over(host: &str) -> Result<()> {
    let (socket, stdin) = (UnixDatagram::unbound()?, std::io::stdin());
    socket.connect(std::env::var("SIMULATOR_SOCKET")?)?;
    let (descriptors, mut space) =
        ([stdin.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    sendmsg(&socket, &[IoSlice::new(host.as_bytes())], &mut control, SendFlags::empty())?;
    Ok(())
}

fn play(path: &str) -> Result<()> {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    let socket = UnixDatagram::bind(path)?;
    // One thread, which leaves the other cores to the server.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let _inside = runtime.enter();
    loop {
        let (mut name, mut space) = ([0; 64], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let length =
            recvmsg(&socket, &mut [IoSliceMut::new(&mut name)], &mut control, RecvFlags::empty())?.bytes;
        let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = control.drain().next() else { continue };
        let stream = UnixStream::from(descriptors.next().context("there are too many open files")?);
        stream.set_nonblocking(true)?;
        let number = str::from_utf8(&name[..length])?.trim_start_matches("node").parse()?;
        runtime.spawn(node::play(number, tokio::net::UnixStream::from_std(stream)?));
    }
}
