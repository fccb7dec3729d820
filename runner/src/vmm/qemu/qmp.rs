//! QEMU's control protocol: lines of JSON on a Unix socket.

use std::{
    fs::File,
    io::{self, IoSlice},
    mem::MaybeUninit,
    os::{fd::AsFd, unix::fs::FileExt},
};

use rustix::{
    fs::{MemfdFlags, memfd_create},
    net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg},
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest},
    net::UnixStream,
};

use crate::error::{Doing, Error, MAX_REASON, printable};

const MAX_LINE: usize = 64 << 10;
/// How many other messages may come before a reply. Events pile up for as long as nothing is asked.
const MAX_SKIPPED: usize = 1 << 16;

pub(super) struct Qmp {
    stream: BufReader<UnixStream>,
    /// What has been read of the next line, also by a call that was given up on.
    line: Vec<u8>,
    /// Replies are matched by id, so that a call that was given up on does not answer the next one.
    last_id: u64,
}

impl Qmp {
    pub(super) async fn connect(stream: std::os::unix::net::UnixStream) -> Result<Self, Error> {
        let stream = stream.set_nonblocking(true).and_then(|()| UnixStream::from_std(stream)).doing("reach QEMU")?;
        let mut qmp = Self { stream: BufReader::new(stream), line: Vec::new(), last_id: 0 };
        let _greeting = qmp.receive().await?;
        qmp.call("qmp_capabilities", json!({})).await?;
        Ok(qmp)
    }

    pub(super) async fn call(&mut self, command: &str, arguments: Value) -> Result<Value, Error> {
        let line = self.request(command, &arguments);
        self.stream.write_all(line.as_bytes()).await.doing("write to QEMU")?;
        self.reply(command).await
    }

    /// Gives QEMU a descriptor called `name`, from which it can read `bytes`.
    pub(super) async fn send_bytes(&mut self, name: &str, bytes: &[u8]) -> Result<(), Error> {
        let file = File::from(memfd_create(name, MemfdFlags::CLOEXEC).doing("make a file in memory")?);
        file.write_all_at(bytes, 0).doing("write a file in memory")?;
        let line = self.request("getfd", &json!({"fdname": name}));
        let stream = self.stream.get_mut();
        let send = || {
            let (descriptors, mut space) = ([file.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&descriptors));
            Ok(sendmsg(&*stream, &[IoSlice::new(line.as_bytes())], &mut control, SendFlags::NOSIGNAL)?)
        };
        let sent = stream.async_io(Interest::WRITABLE, send).await.doing("write to QEMU")?;
        stream.write_all(&line.as_bytes()[sent..]).await.doing("write to QEMU")?;
        self.reply("getfd").await.map(drop)
    }

    fn request(&mut self, command: &str, arguments: &Value) -> String {
        self.last_id += 1;
        json!({"execute": command, "arguments": arguments, "id": self.last_id}).to_string()
    }

    async fn reply(&mut self, command: &str) -> Result<Value, Error> {
        for _ in 0..MAX_SKIPPED {
            let mut message = self.receive().await?;
            if message["id"] == self.last_id {
                return match message["error"]["desc"].as_str() {
                    Some(reason) => Err(Error::Vmm { request: command.into(), reason: printable(reason, MAX_REASON) }),
                    None => Ok(message["return"].take()),
                };
            }
        }
        Err(io::Error::other(format!("it sent {MAX_SKIPPED} messages and no reply"))).doing("read from QEMU")
    }

    async fn receive(&mut self) -> Result<Value, Error> {
        let room = (MAX_LINE - self.line.len()) as u64;
        let read = (&mut self.stream).take(room).read_until(b'\n', &mut self.line).await;
        let message = read.and_then(|_| match self.line.last() {
            Some(b'\n') => Ok(serde_json::from_slice(&std::mem::take(&mut self.line))?),
            _ if self.line.len() == MAX_LINE => Err(io::Error::other(format!("a line is over {MAX_LINE} bytes long"))),
            _ => Err(io::ErrorKind::UnexpectedEof.into()),
        });
        message.doing("read from QEMU")
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::error::describe;

    /// Asks a QEMU that answers with `answer`, as often as `repeats` or until it is hung up on.
    async fn ask(answer: String, repeats: usize) -> Result<Value, String> {
        let (ours, mut theirs) = std::os::unix::net::UnixStream::pair().unwrap();
        let qemu = std::thread::spawn(move || {
            theirs.write_all(b"{}\n{\"id\":1,\"return\":{}}\n").unwrap();
            let _ = (0..repeats).try_for_each(|_| theirs.write_all(answer.as_bytes()));
            theirs
        });
        let outcome = Qmp::connect(ours).await.unwrap().call("stop", json!({})).await;
        qemu.join().unwrap();
        outcome.map_err(|error| describe(&error))
    }

    #[tokio::test]
    async fn what_qemu_answers_is_bounded_and_cannot_forge_a_log_line() {
        assert_eq!(ask("7\n{\"id\":2,\"return\":5}\n".into(), 1).await, Ok(json!(5)));
        assert!(ask("x".repeat(4096), 1 << 14).await.unwrap_err().contains("over 65536 bytes"));
        assert!(ask("{}\n".repeat(1024), 1 << 14).await.unwrap_err().contains("no reply"));
        let refusal = json!({"id": 2, "error": {"desc": "\nERROR forged".repeat(1000)}});
        let message = ask(format!("{refusal}\n"), 1).await.unwrap_err();
        assert!(message.len() < 600 && message.contains(r"\nERROR forged") && !message.contains('\n'), "{message}");
    }
}
