//! What envd knows about the running guest, shared by every connection.

use std::{collections::BTreeMap, fs::File, sync::Arc, time::Duration};

use hotbed_protocol::{
    SandboxId,
    guest::{ENVD_PORT, Identity},
};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{
    boot::{BootError, Step},
    cgroup::{self, Cgroup, Others},
    clients::Clients,
    clock::CLOCK,
    connections::{Connections, HostListener},
    filesystem::Watchers,
    hostname::Hostname,
    log::Log,
    metrics::Metrics,
    process::Processes,
};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(5);

/// What requests take from the identity. It is replaced as a whole.
pub(crate) struct Life {
    pub(crate) sandbox_id: Option<SandboxId>,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) default_user: String,
    pub(crate) default_workdir: Option<String>,
    pub(crate) rehearsal: bool,
}

impl Life {
    pub(crate) fn new(identity: Identity, rehearsal: bool) -> Self {
        let mut env = identity.env;
        for (name, value) in [
            ("E2B_SANDBOX", "true"),
            ("E2B_SANDBOX_ID", identity.sandbox_id.as_str()),
            ("E2B_TEMPLATE_ID", &identity.template_id),
        ] {
            env.entry(name.to_owned()).or_insert_with(|| value.to_owned());
        }
        Self {
            sandbox_id: Some(identity.sandbox_id),
            env,
            default_user: identity.default_user,
            default_workdir: identity.default_workdir,
            rehearsal,
        }
    }

    /// From the boot until the first identity.
    fn anonymous() -> Self {
        Self {
            sandbox_id: None,
            env: BTreeMap::new(),
            default_user: "root".to_owned(),
            default_workdir: None,
            rehearsal: false,
        }
    }
}

pub(crate) struct Guest {
    life: Mutex<Arc<Life>>,
    pub(crate) hostname: Mutex<Hostname>,
    pub(crate) random: File,
    pub(crate) users_cgroup: Cgroup,
    pub(crate) rehearsal_cgroup: Cgroup,
    pub(crate) other_cgroups: Others,
    pub(crate) clients: Clients,
    /// Cloned for as long as a client's call is being answered.
    pub(crate) calls: Arc<()>,
    pub(crate) controllers: Connections,
    pub(crate) processes: Processes,
    pub(crate) watchers: Watchers,
    pub(crate) metrics: Mutex<Metrics>,
    pub(crate) log: Log,
    /// Off while the VM may be stopped. The clock can jump then, and a timer that fell due would run ahead of the
    /// message that starts the next life.
    pub(crate) sampling: watch::Sender<bool>,
}

impl Guest {
    pub(crate) fn new() -> Result<Self, BootError> {
        crate::control::memory::tune();
        Ok(Self {
            life: Mutex::new(Arc::new(Life::anonymous())),
            hostname: Mutex::new(Hostname::install()?),
            random: File::open("/dev/urandom").step("open /dev/urandom")?,
            users_cgroup: Cgroup::create(cgroup::USERS)?,
            rehearsal_cgroup: Cgroup::create(cgroup::REHEARSAL)?,
            other_cgroups: Others::default(),
            clients: Clients::new(HostListener::bind(ENVD_PORT).step("listen for clients")?),
            calls: Arc::default(),
            controllers: Connections::default(),
            processes: Processes::default(),
            watchers: Watchers::default(),
            metrics: Mutex::new(Metrics::open().step("open the kernel's counters")?),
            log: Log::default(),
            sampling: watch::Sender::new(true),
        })
    }

    pub(crate) fn life(&self) -> Arc<Life> {
        self.life.lock().clone()
    }

    pub(crate) fn begin(&self, life: Life) {
        *self.life.lock() = Arc::new(life);
    }

    pub(crate) fn cgroup(&self, rehearsal: bool) -> &Cgroup {
        if rehearsal { &self.rehearsal_cgroup } else { &self.users_cgroup }
    }

    /// Samples the metrics and forgets old processes. This is the only timer of an idle guest.
    pub(crate) async fn keep_house(self: Arc<Self>) {
        let mut sampling = self.sampling.subscribe();
        loop {
            let on = *sampling.borrow_and_update();
            // A rehearsal sets the timer too, so that the first real life finds this code warm.
            let wait = if on { SAMPLE_INTERVAL } else { Duration::from_secs(365 * 86_400) };
            if tokio::time::timeout(wait, sampling.changed()).await.is_err() && on {
                self.processes.expire(CLOCK.now());
                if let Err(error) = self.metrics.lock().record() {
                    self.log.warn("cannot sample the metrics", [("error", error.to_string())]);
                }
            }
        }
    }
}
