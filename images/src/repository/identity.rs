//! Which cluster a repository belongs to.
//!
//! A folder whose filesystem is not mounted, or a bucket with a mistyped prefix, looks like an empty repository. So the
//! repository holds its cluster's id, and a node compares that with its own before it commits, deletes, or believes that
//! an object is missing.

use std::{fs, io};

use hotbed_protocol::ClusterId;

use super::{Repository, decode_record};
use crate::{Context, Error, files};

const KEY: &str = "identity";
/// The file in a data directory that names the node's cluster.
const CLUSTER_ID_FILE: &str = "cluster-id";

impl Repository {
    /// The cluster that the repository belongs to, if it has been initialized.
    pub fn identity(&self) -> Result<Option<ClusterId>, Error> {
        self.read(KEY, None, |bytes| decode_record(KEY, &bytes))
    }

    /// The cluster that this node has joined, if it has.
    pub fn joined(&self) -> Result<Option<ClusterId>, Error> {
        let Some(path) = self.data_dir.as_ref().map(|dir| dir.join(CLUSTER_ID_FILE)) else { return Ok(None) };
        match fs::read_to_string(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            text => text.context("read", &path)?.trim().parse().map(Some).map_err(|bad| Error::damaged(&path, bad)),
        }
    }

    /// Gives the repository to `cluster`.
    pub fn initialize(&self, cluster: &ClusterId) -> Result<(), Error> {
        self.objects.prepare()?;
        self.put_record(KEY, cluster)
    }

    /// Makes this node one of `cluster`, whose repository this has been found to be.
    pub fn join(&self, cluster: &ClusterId) -> Result<(), Error> {
        // A copy that was made with a tool for object stores lacks the folders that were empty.
        self.objects.prepare()?;
        match &self.data_dir {
            Some(dir) if self.joined()?.is_none() => {
                files::write_durably(dir, CLUSTER_ID_FILE, format!("{cluster}\n").as_bytes())
            }
            _ => Ok(()),
        }
    }

    /// Tells an operator why a repository with the identity `found` is not that of `cluster`.
    pub fn explain_mismatch(&self, cluster: &ClusterId, found: Option<&ClusterId>) -> String {
        let location = &self.location;
        match found {
            Some(other) => format!(
                "{location} is the repository of cluster {other}, and this is cluster {cluster}; check the \
                 [repository] settings"
            ),
            None => format!(
                "{location} is not the repository of cluster {cluster}: it has no object `{KEY}`; mount it, check \
                 the [repository] settings, or copy all of the repository there"
            ),
        }
    }

    /// Fails unless this is the repository of the node's cluster.
    pub(crate) fn check_identity(&self) -> Result<(), Error> {
        if self.data_dir.is_none() {
            return Ok(());
        }
        let found = self.identity().map_err(|error| match error {
            // That says nothing about the object that the caller is after.
            Error::Lost(reason) => Error::Repository(reason),
            other => other,
        })?;
        match self.joined()? {
            Some(cluster) if found.as_ref() == Some(&cluster) => Ok(()),
            Some(cluster) => Err(Error::Repository(self.explain_mismatch(&cluster, found.as_ref()))),
            None => Err(Error::Repository("this node has not joined its cluster yet".into())),
        }
    }
}
