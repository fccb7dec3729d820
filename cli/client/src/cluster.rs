//! Nodes, and outliving one.

use hotbed_protocol::{
    NodeId, SandboxId,
    api::{Checkpoints, Node, Recover, Sandbox, SetCheckpoints},
};
use reqwest::Method;

use crate::{
    Client, Error,
    http::{json, send},
};

impl Client {
    /// Every node that has not been removed.
    pub async fn nodes(&self) -> Result<Vec<Node>, Error> {
        json(send(self.call(Method::GET, &["nodes"])).await?).await
    }

    /// One of them.
    pub async fn node(&self, id: &NodeId) -> Result<Node, Error> {
        json(send(self.call(Method::GET, &["nodes", id.as_str()])).await?).await
    }

    /// Gives a node nothing new.
    pub async fn cordon(&self, id: &NodeId) -> Result<Node, Error> {
        self.change_node(id, "cordon").await
    }

    /// Ends a cordon or a drain.
    pub async fn uncordon(&self, id: &NodeId) -> Result<Node, Error> {
        self.change_node(id, "uncordon").await
    }

    /// Begins to move every sandbox off a node.
    pub async fn drain(&self, id: &NodeId) -> Result<Node, Error> {
        self.change_node(id, "drain").await
    }

    /// Gives up a node that has stopped for good.
    pub async fn remove_node(&self, id: &NodeId) -> Result<(), Error> {
        send(self.call(Method::DELETE, &["nodes", id.as_str()])).await.map(drop)
    }

    /// How often a sandbox takes a checkpoint, and when it took the last.
    pub async fn checkpoints(&self, id: &SandboxId) -> Result<Checkpoints, Error> {
        json(send(self.call(Method::GET, &["sandboxes", id.as_str(), "checkpoints"])).await?).await
    }

    /// Sets how often that is. With `None` it takes no more, and its last is deleted.
    pub async fn set_checkpoints(&self, id: &SandboxId, interval_seconds: Option<u32>) -> Result<Checkpoints, Error> {
        let request = self.call(Method::PUT, &["sandboxes", id.as_str(), "checkpoints"]);
        json(send(request.json(&SetCheckpoints { interval_seconds })).await?).await
    }

    /// Starts a new sandbox from the last checkpoint of a lost one.
    pub async fn recover(&self, id: &SandboxId, recover: Recover) -> Result<Sandbox, Error> {
        json(self.act(id, "recover", &recover).await?).await
    }

    async fn change_node(&self, id: &NodeId, action: &str) -> Result<Node, Error> {
        json(send(self.call(Method::POST, &["nodes", id.as_str(), action])).await?).await
    }
}
