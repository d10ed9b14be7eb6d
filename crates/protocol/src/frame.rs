//! Messages on a byte stream: two big-endian `u32` lengths, a JSON header, then raw bytes.

use std::io;
use std::marker::PhantomData;

use bytes::{Buf, Bytes, BytesMut};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const LENGTHS: usize = 8;
const MAX_FRAME_BYTES: usize = 64 * 1024 * 1024;
/// How much of a file or a log goes into one frame.
pub const CHUNK_BYTES: usize = 256 * 1024;

/// Appends one frame to `buffer`.
pub fn encode_into(buffer: &mut Vec<u8>, message: &impl Serialize, payload: &[u8]) {
    let start = buffer.len();
    buffer.reserve(LENGTHS + 256 + payload.len());
    buffer.extend([0; LENGTHS]);
    serde_json::to_writer(&mut *buffer, message).expect("messages have only text keys");
    let header_length = (buffer.len() - start - LENGTHS) as u32;
    buffer[start..start + 4].copy_from_slice(&header_length.to_be_bytes());
    buffer[start + 4..start + LENGTHS].copy_from_slice(&(payload.len() as u32).to_be_bytes());
    buffer.extend_from_slice(payload);
}

pub fn encode(message: &impl Serialize, payload: &[u8]) -> Vec<u8> {
    let mut buffer = Vec::new();
    encode_into(&mut buffer, message, payload);
    buffer
}

pub async fn write(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &impl Serialize,
    payload: &[u8],
) -> io::Result<()> {
    stream.write_all(&encode(message, payload)).await?;
    stream.flush().await
}

/// Takes one frame off the front of `buffer`, if all of it is there.
pub fn decode<T: DeserializeOwned>(buffer: &mut BytesMut) -> io::Result<Option<(T, Bytes)>> {
    let Some(mut lengths) = buffer.get(..LENGTHS) else { return Ok(None) };
    let (header_length, payload_length) = (lengths.get_u32() as usize, lengths.get_u32() as usize);
    let total = LENGTHS + header_length + payload_length;
    if total > MAX_FRAME_BYTES {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "the stream is not in fabrun's protocol"));
    }
    if buffer.len() < total {
        buffer.reserve(total - buffer.len());
        return Ok(None);
    }
    buffer.advance(LENGTHS);
    let message = serde_json::from_slice(&buffer.split_to(header_length))?;
    Ok(Some((message, buffer.split_to(payload_length).freeze())))
}

/// A value that lists every node of a gang and goes to each of them. It is encoded and compressed once.
pub struct Broadcast<T> {
    pub value: T,
    payload: std::sync::OnceLock<Vec<u8>>,
}

impl<T: Serialize + DeserializeOwned> Broadcast<T> {
    pub fn new(value: T) -> std::sync::Arc<Self> {
        Self { value, payload: Default::default() }.into()
    }

    pub fn payload(&self) -> &[u8] {
        self.payload.get_or_init(|| {
            miniz_oxide::deflate::compress_to_vec(
                &serde_json::to_vec(&self.value).expect("messages have only text keys"),
                3,
            )
        })
    }

    pub fn decode(payload: &[u8]) -> io::Result<T> {
        let json = miniz_oxide::inflate::decompress_to_vec_with_limit(payload, MAX_FRAME_BYTES);
        Ok(serde_json::from_slice(&json.map_err(|error| io::Error::other(error.to_string()))?)?)
    }
}

pub struct Reader<R, T> {
    stream: R,
    buffer: BytesMut,
    message: PhantomData<fn() -> T>,
}

impl<R: AsyncRead + Unpin, T: DeserializeOwned> Reader<R, T> {
    pub fn new(stream: R) -> Self {
        Self { stream, buffer: BytesMut::new(), message: PhantomData }
    }

    /// The next frame, or `None` once the stream ends. Safe to cancel: no byte is lost.
    pub async fn next(&mut self) -> io::Result<Option<(T, Bytes)>> {
        loop {
            if let Some(frame) = decode(&mut self.buffer)? {
                return Ok(Some(frame));
            }
            if self.buffer.capacity() == self.buffer.len() {
                self.buffer.reserve(4096);
            }
            if self.stream.read_buf(&mut self.buffer).await? == 0 {
                return Ok(None);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn frames_survive_any_split(frames: Vec<(String, Vec<u8>)>, piece in 1..50usize) {
            let stream: Vec<u8> = frames.iter().flat_map(|(message, payload)| encode(message, payload)).collect();
            let (mut buffer, mut decoded) = (BytesMut::new(), Vec::new());
            for piece in stream.chunks(piece) {
                buffer.extend_from_slice(piece);
                while let Some((message, payload)) = decode::<String>(&mut buffer).unwrap() {
                    decoded.push((message, payload.to_vec()));
                }
            }
            prop_assert_eq!(decoded, frames);
        }
    }

    #[test]
    fn a_shell_banner_is_not_taken_for_a_frame() {
        assert!(decode::<String>(&mut BytesMut::from("Welcome to Ubuntu")).is_err());
    }
}
