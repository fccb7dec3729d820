//! The messages of `process.Process`.
//!
//! | Method | Request | Response |
//! |---|---|---|
//! | `Start` | [`StartRequest`] | a stream of [`EventResponse`] |
//! | `Connect` | [`ProcessRequest`] | a stream of [`EventResponse`] |
//! | `List` | [`Empty`] | [`ListResponse`] |
//! | `Update` | [`UpdateRequest`] | [`Empty`] |
//! | `SendInput` | [`SendInputRequest`] | [`Empty`] |
//! | `StreamInput` | a stream of [`StreamInputRequest`] | a stream of one [`Empty`] |
//! | `SendSignal` | [`SendSignalRequest`] | [`Empty`] |
//! | `CloseStdin` | [`ProcessRequest`] | [`Empty`] |

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    Empty,
    json::{base64_bytes, integer, is_default, proto_enum},
};

/// What to run.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    /// The program. A name without a slash is looked up in `PATH`.
    pub cmd: String,
    /// Its arguments, without its own name.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub args: Vec<String>,
    /// Variables on top of the sandbox's.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub envs: BTreeMap<String, String>,
    /// The folder to run in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
}

/// A terminal.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pty {
    /// Its size.
    pub size: Size,
}

/// The size of a terminal, in characters.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Size {
    /// The width.
    #[serde(deserialize_with = "integer")]
    pub cols: u32,
    /// The height.
    #[serde(deserialize_with = "integer")]
    pub rows: u32,
}

/// Names a process.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Selector {
    /// By its id in the guest.
    Pid(#[serde(deserialize_with = "integer")] u32),
    /// By the tag that it was started with.
    Tag(String),
}

/// Bytes for a process.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Input {
    /// For its standard input.
    Stdin(#[serde(with = "base64_bytes")] Bytes),
    /// For its terminal.
    Pty(#[serde(with = "base64_bytes")] Bytes),
}

/// Bytes from a process.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Output {
    /// From its standard output.
    Stdout(#[serde(with = "base64_bytes")] Bytes),
    /// From its standard error.
    Stderr(#[serde(with = "base64_bytes")] Bytes),
    /// From its terminal.
    Pty(#[serde(with = "base64_bytes")] Bytes),
}

/// How a process ended.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct End {
    /// Its exit code, or -1 after a signal.
    #[serde(alias = "exit_code", deserialize_with = "integer", skip_serializing_if = "is_default")]
    pub exit_code: i32,
    /// False after a signal.
    #[serde(skip_serializing_if = "is_default")]
    pub exited: bool,
    /// Such as `exit status 0` or `signal: killed`.
    pub status: String,
    /// Repeats `status`, unless the process succeeded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// What a stream tells about a process: `Start`, then any number of `Data` and `Keepalive`, then `End`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Event {
    /// The stream is attached.
    Start {
        /// The id of the process in the guest.
        #[serde(deserialize_with = "integer")]
        pid: u32,
    },
    /// The process wrote something.
    Data(Output),
    /// The process is over.
    End(End),
    /// Nothing happened for a while.
    Keepalive(Empty),
}

/// A message in the stream of `Start` or `Connect`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct EventResponse {
    /// What happened.
    pub event: Event,
}

/// Starts a process.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct StartRequest {
    /// What to run.
    pub process: Config,
    /// Runs it in a terminal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pty: Option<Pty>,
    /// A name to find it by.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag: Option<String>,
    /// With `false`, its standard input is `/dev/null`. Otherwise it is a pipe.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stdin: Option<bool>,
}

/// A request that only names a process.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessRequest {
    /// Which.
    pub process: Selector,
}

/// A running process.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessInfo {
    /// What it was started with.
    pub config: Config,
    /// Its id in the guest.
    #[serde(deserialize_with = "integer")]
    pub pid: u32,
    /// Its tag.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag: Option<String>,
}

/// The answer to `List`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ListResponse {
    /// The processes that clients started and that still run.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub processes: Vec<ProcessInfo>,
}

/// Resizes a terminal.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct UpdateRequest {
    /// Whose.
    pub process: Selector,
    /// The new size.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pty: Option<Pty>,
}

/// Writes to a process.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SendInputRequest {
    /// Which.
    pub process: Selector,
    /// What.
    pub input: Input,
}

/// A message in the request of `StreamInput`: `Start`, then any number of the others.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum StreamInputRequest {
    /// Chooses the process.
    Start {
        /// Which.
        process: Selector,
    },
    /// Writes to it.
    Data {
        /// What.
        input: Input,
    },
    /// Does nothing.
    Keepalive(Empty),
}

proto_enum! {
    /// The signals that a client can send.
    Signal {
        /// None, or one that is not offered.
        Unspecified = "SIGNAL_UNSPECIFIED",
        /// `SIGTERM`.
        Term = "SIGNAL_SIGTERM" | 15,
        /// `SIGKILL`.
        Kill = "SIGNAL_SIGKILL" | 9,
    }
}

/// Signals a process.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SendSignalRequest {
    /// Which.
    pub process: Selector,
    /// With what.
    #[serde(default)]
    pub signal: Signal,
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json, to_value};

    use super::*;

    #[test]
    fn events_are_written_as_clients_expect() {
        let written = |event| to_value(EventResponse { event }).unwrap();
        assert_eq!(written(Event::Data(Output::Stdout("hi".into()))), json!({"event": {"data": {"stdout": "aGk="}}}));
        assert_eq!(written(Event::Keepalive(Empty {})), json!({"event": {"keepalive": {}}}));
        let end = End { exited: true, status: "exit status 0".into(), ..End::default() };
        assert_eq!(written(Event::End(end)), json!({"event": {"end": {"exited": true, "status": "exit status 0"}}}));
    }

    #[test]
    fn every_spelling_that_proto3_allows_is_read() {
        let expected = SendSignalRequest { process: Selector::Pid(7), signal: Signal::Kill };
        for request in
            [json!({"process": {"pid": 7}, "signal": "SIGNAL_SIGKILL"}), json!({"process": {"pid": "7"}, "signal": 9})]
        {
            assert_eq!(from_value::<SendSignalRequest>(request).unwrap(), expected);
        }
        for text in ["+/8=", "+/8", "-_8="] {
            assert_eq!(from_value::<Input>(json!({"pty": text})).unwrap(), Input::Pty(vec![0xfb, 0xff].into()));
        }
        assert_eq!(from_value::<End>(json!({"exit_code": -1})).unwrap().exit_code, -1);
    }

    #[test]
    fn values_out_of_range_are_refused() {
        assert!(from_value::<Selector>(json!({"pid": -1})).is_err());
        assert!(from_value::<Selector>(json!({"pid": 1u64 << 32})).is_err());
        assert!(from_value::<Input>(json!({"stdin": "not base64"})).is_err());
    }
}
