//! The messages of `filesystem.Filesystem`, and the replies of `/files`.
//!
//! | Method | Request | Response |
//! |---|---|---|
//! | `Stat`, `MakeDir` | [`PathRequest`] | [`EntryResponse`] |
//! | `Move` | [`MoveRequest`] | [`EntryResponse`] |
//! | `ListDir` | [`ListDirRequest`] | [`ListDirResponse`] |
//! | `Remove` | [`PathRequest`] | [`Empty`] |
//! | `WatchDir` | [`WatchRequest`] | a stream of [`WatchResponse`] |
//! | `CreateWatcher` | [`WatchRequest`] | [`WatcherId`] |
//! | `GetWatcherEvents` | [`WatcherId`] | [`WatcherEvents`] |
//! | `RemoveWatcher` | [`WatcherId`] | [`Empty`] |

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Empty,
    json::{int64, integer, is_default, proto_enum},
};

proto_enum! {
    /// What a path leads to.
    FileType {
        /// None of the others.
        Unspecified = "FILE_TYPE_UNSPECIFIED",
        /// A regular file.
        File = "FILE_TYPE_FILE" | 1,
        /// A folder.
        Directory = "FILE_TYPE_DIRECTORY" | 2,
        /// A symbolic link that leads nowhere.
        Symlink = "FILE_TYPE_SYMLINK" | 3,
    }
}

/// Describes a path.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Entry {
    /// Its last component.
    pub name: String,
    /// For a symbolic link, the type of its target.
    #[serde(rename = "type", skip_serializing_if = "is_default")]
    pub kind: FileType,
    /// The absolute path.
    pub path: String,
    /// In bytes.
    #[serde(serialize_with = "int64", deserialize_with = "integer", skip_serializing_if = "is_default")]
    pub size: i64,
    /// The nine permission bits. For a symbolic link, those of its target.
    #[serde(deserialize_with = "integer", skip_serializing_if = "is_default")]
    pub mode: u32,
    /// Such as `drwxr-xr-x`.
    pub permissions: String,
    /// The owner's name, or number if it has none.
    pub owner: String,
    /// The group's name, or number if it has none.
    pub group: String,
    /// When the content last changed.
    #[serde(alias = "modified_time")]
    pub modified_time: Timestamp,
    /// The absolute path that a symbolic link resolves to.
    #[serde(alias = "symlink_target", skip_serializing_if = "Option::is_none")]
    pub symlink_target: Option<String>,
    /// What the upload of the file attached to it.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, String>,
    /// Whether the path itself is a symbolic link.
    #[serde(alias = "is_symlink", skip_serializing_if = "is_default")]
    pub is_symlink: bool,
}

/// A request that only names a path.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PathRequest {
    /// Absolute, or relative to the user's home.
    pub path: String,
}

/// A response that describes one path.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct EntryResponse {
    /// The description.
    pub entry: Entry,
}

/// Renames a path.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct MoveRequest {
    /// From.
    pub source: String,
    /// To.
    pub destination: String,
}

/// Lists a folder.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ListDirRequest {
    /// Which.
    pub path: String,
    /// How many levels. 0 means 1.
    #[serde(deserialize_with = "integer")]
    pub depth: u32,
}

/// The answer to `ListDir`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ListDirResponse {
    /// Depth first, sorted by name, without the folder itself.
    pub entries: Vec<Entry>,
}

/// Watches a folder.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WatchRequest {
    /// Which.
    pub path: String,
    /// Also watches the folders under it, those made later included.
    pub recursive: bool,
    /// Adds an [`Entry`] to the events that leave one.
    #[serde(alias = "include_entry")]
    pub include_entry: bool,
    /// Accepts a file system on which changes can go unnoticed.
    #[serde(alias = "allow_network_mounts")]
    pub allow_network_mounts: bool,
}

proto_enum! {
    /// What happened to a path.
    EventType {
        /// None of the others.
        Unspecified = "EVENT_TYPE_UNSPECIFIED",
        /// It was made, or something was renamed to it.
        Create = "EVENT_TYPE_CREATE" | 1,
        /// Its content changed.
        Write = "EVENT_TYPE_WRITE" | 2,
        /// It was deleted.
        Remove = "EVENT_TYPE_REMOVE" | 3,
        /// It was renamed to something else.
        Rename = "EVENT_TYPE_RENAME" | 4,
        /// Its attributes changed.
        Chmod = "EVENT_TYPE_CHMOD" | 5,
    }
}

/// A change under a watched folder.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct FsEvent {
    /// The path, relative to the watched folder.
    pub name: String,
    /// What happened.
    #[serde(rename = "type")]
    pub kind: EventType,
    /// The path's description, if it was asked for and the path still exists.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entry: Option<Box<Entry>>,
}

/// A message in the stream of `WatchDir`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum WatchResponse {
    /// The watch is armed. Always the first message.
    Start(Empty),
    /// Something changed.
    Filesystem(FsEvent),
    /// Nothing happened for a while.
    Keepalive(Empty),
}

/// Names a watcher that is polled.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WatcherId {
    /// What `CreateWatcher` answered.
    #[serde(alias = "watcher_id")]
    pub watcher_id: String,
}

/// The answer to `GetWatcherEvents`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct WatcherEvents {
    /// The changes since the last call, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub events: Vec<FsEvent>,
}

/// An element of the array that answers `POST /files`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename = "file")]
pub struct WrittenFile {
    /// The last component of its path.
    pub name: String,
    /// The absolute path.
    pub path: String,
    /// What the upload attached to it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, String>,
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json, to_value};

    use super::*;

    #[test]
    fn an_entry_is_written_in_the_proto3_mapping_and_read_back() {
        let entry = Entry { name: "a".into(), kind: FileType::File, size: 1 << 60, mode: 0o644, ..Entry::default() };
        let written = to_value(&entry).unwrap();
        assert_eq!(written["type"], "FILE_TYPE_FILE");
        assert_eq!(written["size"], "1152921504606846976");
        assert_eq!(written["modifiedTime"], "1970-01-01T00:00:00Z");
        assert!(written.get("isSymlink").is_none());
        assert_eq!(from_value::<Entry>(written).unwrap(), entry);
    }

    #[test]
    fn field_names_are_also_read_in_snake_case() {
        let request: WatchRequest = from_value(json!({"include_entry": true, "allowNetworkMounts": true})).unwrap();
        assert!(request.include_entry && request.allow_network_mounts && !request.recursive);
    }

    #[test]
    fn a_written_file_says_that_it_is_one() {
        let file = WrittenFile { name: "a".into(), path: "/a".into(), metadata: BTreeMap::new() };
        let written = to_value(&file).unwrap();
        assert_eq!(written, json!({"type": "file", "name": "a", "path": "/a"}));
        assert_eq!(from_value::<WrittenFile>(written).unwrap(), file);
    }
}
