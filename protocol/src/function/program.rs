//! The program that a version's snapshot has running.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Secret;

/// What makes a build a version of a function.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FunctionOrder {
    /// The function's name.
    pub name: String,
    /// The version's number.
    pub version: u32,
    /// What to start.
    pub entry: Entry,
    /// How it is spoken to.
    pub program: Program,
    /// How many requests it will have at a time.
    pub concurrency: u32,
    /// How long it may take to become ready.
    pub start_timeout_s: u32,
    /// Its variables, over those of its image and steps.
    pub env: BTreeMap<String, String>,
    /// More variables, which only its process gets, and which the runner writes nowhere.
    pub secrets: BTreeMap<String, Secret>,
}

/// What a function starts.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    /// A command for a shell.
    Command(String),
    /// Hotbed's own runtime, around `module.function`.
    Handler(Language, String),
    /// What its image or template starts, with Docker's rules for replacing either part.
    Inherited {
        /// Replaces the image's `ENTRYPOINT`, and drops its `CMD`.
        entrypoint: Option<Vec<String>>,
        /// Replaces its `CMD`.
        args: Option<Vec<String>>,
    },
}

/// A language that Hotbed has a runtime for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum Language {
    /// Run by `python3`.
    Python,
    /// Run by `node`.
    Node,
}

/// How a program gets its requests.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Interface {
    /// It serves HTTP on this port.
    Http(u16),
    /// It asks Lambda's Runtime API, which envd offers.
    RuntimeApi,
}

/// All that a runner needs to use the program in a snapshot. Manifests hold it, so a new field needs a default.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    /// How it gets its requests.
    pub interface: Interface,
    /// Sent before the capture, and to each warm VM.
    pub warm_up: Option<WarmUp>,
    /// The path that gets a `POST` after each restore.
    pub on_restore: Option<String>,
    /// Whether it was given secrets, so that the repository may have its memory and its own files only encrypted.
    pub has_secrets: bool,
}

/// A request that changes nothing, and takes a program down the paths of a real one.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct WarmUp {
    /// With its query. Unset, the body is an event.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// With it the request is a `POST`, and otherwise a `GET`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub body: Option<String>,
}
