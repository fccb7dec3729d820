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
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Interest, Lines},
    net::UnixStream,
};

use crate::error::{Doing, Error};

pub(super) struct Qmp {
    lines: Lines<BufReader<UnixStream>>,
    /// Replies are matched by id, so that a call that was given up on does not answer the next one.
    last_id: u64,
}

impl Qmp {
    pub(super) async fn connect(stream: std::os::unix::net::UnixStream) -> Result<Self, Error> {
        let stream = stream.set_nonblocking(true).and_then(|()| UnixStream::from_std(stream)).doing("reach QEMU")?;
        let mut qmp = Self { lines: BufReader::new(stream).lines(), last_id: 0 };
        let _greeting = qmp.receive().await?;
        qmp.call("qmp_capabilities", json!({})).await?;
        Ok(qmp)
    }

    pub(super) async fn call(&mut self, command: &str, arguments: Value) -> Result<Value, Error> {
        let line = self.request(command, &arguments);
        self.lines.get_mut().get_mut().write_all(line.as_bytes()).await.doing("write to QEMU")?;
        self.reply(command).await
    }

    /// Gives QEMU a descriptor called `name`, from which it can read `bytes`.
    pub(super) async fn send_bytes(&mut self, name: &str, bytes: &[u8]) -> Result<(), Error> {
        let file = File::from(memfd_create(name, MemfdFlags::CLOEXEC).doing("make a file in memory")?);
        file.write_all_at(bytes, 0).doing("write a file in memory")?;
        let line = self.request("getfd", &json!({"fdname": name}));
        let stream = self.lines.get_mut().get_mut();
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
        loop {
            let mut message = self.receive().await?;
            if message["id"] == self.last_id {
                return match message["error"]["desc"].as_str() {
                    Some(reason) => Err(Error::Vmm { request: command.into(), reason: reason.into() }),
                    None => Ok(message["return"].take()),
                };
            }
        }
    }

    async fn receive(&mut self) -> Result<Value, Error> {
        let line = self.lines.next_line().await.and_then(|line| line.ok_or(io::ErrorKind::UnexpectedEof.into()));
        line.and_then(|line| Ok(serde_json::from_str(&line)?)).doing("read from QEMU")
    }
}
