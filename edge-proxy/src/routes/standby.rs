//! Every route of a cluster, so that an edge can serve a sandbox that it has never seen while no pool manager answers.

use std::{collections::HashMap, sync::Arc, time::Duration};

use hotbed_protocol::{
    SandboxId,
    route::{Cursor, Route, RouteChanges},
};

use super::Routes;

const POLL: Duration = Duration::from_millis(250);
/// After a failure, and where there is no cluster.
const REST: Duration = Duration::from_secs(2);

pub(super) type Table = HashMap<SandboxId, Arc<Route>>;

impl Routes {
    /// Follows the changes for as long as it is polled.
    pub(crate) async fn keep_standby(&self) {
        // The routes of a list that is not whole yet.
        let (mut cursor, mut listed) = (None::<Cursor>, None::<Table>);
        loop {
            let request = self.client.post(format!("{}/changes", self.base_url)).json(&cursor);
            let ask = async { request.bearer_auth(self.cluster_token.expose()).send().await?.json().await };
            let Ok(RouteChanges { cursor: Some(next), anew, routes, gone }) = ask.await else {
                tokio::time::sleep(REST).await;
                continue;
            };
            let (is_listing, is_idle) = (next.listed.is_some(), routes.len() + gone.len() < 100);
            let routes = routes.into_iter().map(|route| (route.sandbox.clone(), Arc::new(route)));
            let unfinished = listed.take();
            match if anew { Some(Table::new()) } else { unfinished } {
                Some(mut table) => {
                    table.extend(routes);
                    // The old table is dropped after the lock.
                    let _old = if is_listing {
                        listed.replace(table)
                    } else {
                        Some(std::mem::replace(&mut *self.standby.write(), table))
                    };
                }
                None => {
                    let mut standby = self.standby.write();
                    standby.extend(routes);
                    gone.iter().for_each(|id| drop(standby.remove(id)));
                }
            }
            cursor = Some(next);
            if is_idle {
                tokio::time::sleep(POLL).await;
            }
        }
    }
}
