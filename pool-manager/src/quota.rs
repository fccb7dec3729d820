//! Holds each tenant to its quotas.
//!
//! A call claims what it is about to add, and keeps the claim until the catalog has the result. So at every moment the
//! claims and the catalog together cover all that a tenant has. A quota only ever refuses a claim: it stops no pause,
//! and ends nothing.

mod rate;
mod stored;

use std::{collections::HashSet, sync::Arc, time::Instant};

use axum::http::StatusCode;
use hotbed_protocol::{
    SandboxId, SnapshotId,
    api::{Quotas, RATE_LIMITED, Usage},
};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::{OwnedRwLockReadGuard, RwLock};

use self::rate::Rate;
pub(crate) use self::stored::StoredBytes;
use crate::{
    Manager, catalog,
    error::{ApiError, Result},
    keys,
};

/// After this many seats were given out they are counted again, however far the quota is, to bound the memory.
const RECOUNT_AFTER: usize = 1024;

/// A tenant, its quotas, and its calls that are under way.
pub(crate) struct Account {
    pub(crate) name: String,
    pub(crate) created_at: Timestamp,
    /// False once the tenant is deleted. Each claim holds it for reading.
    pub(crate) open: Arc<RwLock<bool>>,
    quotas: Mutex<Quotas>,
    rate: Mutex<Rate>,
    /// Held while seats are claimed. Empty until a quota needs it.
    seated: tokio::sync::Mutex<Option<Seated>>,
    claimed_seats: Mutex<HashSet<SandboxId>>,
    claimed_builds: Mutex<HashSet<SnapshotId>>,
}

/// The sandboxes that had a seat at the last count, and those that were given one since. Some may have left, so it can
/// only be too large: a claim that fits it is sound, and only one that does not has to ask the catalog.
struct Seated {
    ids: HashSet<SandboxId>,
    recount_at: usize,
}

/// Part of a quota, until this is dropped.
pub(crate) struct Claim {
    account: Arc<Account>,
    seats: Vec<SandboxId>,
    build: Option<SnapshotId>,
    _open: OwnedRwLockReadGuard<bool>,
}

impl Account {
    pub(crate) fn new(tenant: catalog::Tenant) -> Arc<Self> {
        Arc::new(Self {
            name: tenant.name,
            created_at: tenant.created_at,
            open: Arc::new(RwLock::new(true)),
            quotas: Mutex::new(tenant.quotas),
            rate: Mutex::default(),
            seated: tokio::sync::Mutex::default(),
            claimed_seats: Mutex::default(),
            claimed_builds: Mutex::default(),
        })
    }

    pub(crate) fn quotas(&self) -> Quotas {
        *self.quotas.lock()
    }

    pub(crate) fn set_quotas(&self, quotas: Quotas) {
        if std::mem::replace(&mut *self.quotas.lock(), quotas).requests_per_second != quotas.requests_per_second {
            *self.rate.lock() = Rate::default();
        }
    }

    /// Counts one call of the API.
    pub(crate) fn charge(&self) -> Result<()> {
        let Some(per_second) = self.quotas().requests_per_second else { return Ok(()) };
        if self.rate.lock().admits(per_second, Instant::now()) {
            return Ok(());
        }
        let message = format!("tenant {:?} is over its rate of requests, which is {per_second} a second", self.name);
        Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).coded(RATE_LIMITED).worth_a_retry())
    }

    /// For a sandbox that turns out to run though no claim is known to have covered it.
    pub(crate) async fn doubt_seats(&self) {
        *self.seated.lock().await = None;
    }

    /// Harbor waits for room only if the message has these words.
    fn refusal(&self, what: &str, why: String, error_code: &'static str) -> ApiError {
        let message = format!("tenant {:?} is at its maximum number of concurrent {what}: {why}", self.name);
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).coded(error_code)
    }
}

impl Claim {
    /// How many of the sandboxes that were asked for have a seat, counted from the first.
    pub(crate) fn seats(&self) -> usize {
        self.seats.len()
    }

    /// What to tell the others.
    pub(crate) fn no_seat(&self) -> ApiError {
        let most = self.account.quotas().sandboxes.map_or_else(|| "reached".to_owned(), |most| most.to_string());
        self.account.refusal("sandboxes", format!("its quota is {most}; pause or delete one"), "quota_sandboxes")
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut seats = self.account.claimed_seats.lock();
        for id in &self.seats {
            seats.remove(id);
        }
        if let Some(build) = &self.build {
            self.account.claimed_builds.lock().remove(build);
        }
    }
}

impl Manager {
    /// Seats for new sandboxes: as many as there are, and at least one. A deadline can turn any of them into a pause,
    /// so they need room to store too.
    pub(crate) async fn claim_new(&self, tenant: &str, ids: &[SandboxId]) -> Result<Claim> {
        let claim = self.claim_nothing(tenant).await?;
        self.check_stored(&claim.account, "sandboxes")?;
        self.with_seats(claim, ids).await
    }

    /// A seat for a sandbox that is to run again, unless it has one. The caller holds the sandbox's lock.
    pub(crate) async fn claim_again(&self, tenant: &str, id: &SandboxId) -> Result<Claim> {
        self.with_seats(self.claim_nothing(tenant).await?, std::slice::from_ref(id)).await
    }

    /// Room for the build that will have this snapshot.
    pub(crate) async fn claim_build(&self, tenant: &str, snapshot: &SnapshotId) -> Result<Claim> {
        let mut claim = self.claim_nothing(tenant).await?;
        let account = claim.account.clone();
        self.check_stored(&account, "builds")?;
        let mut claimed = account.claimed_builds.lock();
        if let Some(most) = account.quotas().builds
            && self.templates.shelf().builds_with(tenant, claimed.iter()) >= most as usize
        {
            let why = format!("its quota is {most}, and each snapshot or build that it keeps is one; delete one");
            return Err(account.refusal("builds", why, "quota_builds").not_worth_a_retry());
        }
        claimed.insert(snapshot.clone());
        claim.build = Some(snapshot.clone());
        Ok(claim)
    }

    pub(crate) async fn usage(&self, tenant: &str) -> Result<Usage> {
        let (sandboxes, paused_sandboxes) = self.catalog.count_sandboxes(tenant, catalog::now()).await?;
        let pools = self.pools().into_iter().filter(|found| found.template.tenant == tenant);
        Ok(Usage {
            sandboxes,
            paused_sandboxes,
            warm: pools.map(|found| self.fleet.warm(found.wanted())).sum(),
            builds: self.templates.shelf().totals(tenant).builds.try_into().unwrap_or(u32::MAX),
            stored_bytes: self.stored_bytes(tenant),
        })
    }

    /// The seats that a tenant's sandboxes leave for its instances and warm VMs, if it has a quota.
    pub(crate) async fn spare_seats(&self, tenant: &str) -> sqlx::Result<Option<u32>> {
        let Some(most) = self.sandbox_quota(tenant) else { return Ok(None) };
        Ok(Some(most.saturating_sub(self.catalog.count_sandboxes(tenant, catalog::now()).await?.0)))
    }

    pub(crate) fn sandbox_quota(&self, tenant: &str) -> Option<u32> {
        self.tenants.get(tenant).ok()?.quotas().sandboxes
    }

    pub(crate) fn stored_bytes(&self, tenant: &str) -> u64 {
        self.stored.of(tenant).saturating_add(self.templates.shelf().totals(tenant).stored_bytes)
    }

    async fn claim_nothing(&self, tenant: &str) -> Result<Claim> {
        let account = self.tenants.get(tenant).map_err(|_| keys::not_valid())?;
        let open = account.open.clone().read_owned().await;
        if *open { Ok(Claim { account, seats: Vec::new(), build: None, _open: open }) } else { Err(keys::not_valid()) }
    }

    async fn with_seats(&self, mut claim: Claim, ids: &[SandboxId]) -> Result<Claim> {
        let account = claim.account.clone();
        let mut known = account.seated.lock().await;
        let mut granted = ids.len();
        match account.quotas().sandboxes.map(|most| most as usize) {
            None => *known = None,
            Some(most) => {
                let new = |seated: &Seated| ids.iter().filter(|id| !seated.ids.contains(*id)).count();
                let fits = |seated: &Seated| seated.ids.len() + new(seated) <= most.min(seated.recount_at);
                let seated = match known.take().filter(fits) {
                    Some(seated) => seated,
                    None => self.count_seats(&account).await?,
                };
                let seated = &mut known.insert(seated).ids;
                let seat =
                    |id: &&SandboxId| seated.contains(*id) || (seated.len() < most && seated.insert((*id).clone()));
                granted = ids.iter().take_while(seat).count();
            }
        }
        claim.seats = ids[..granted].to_vec();
        account.claimed_seats.lock().extend(claim.seats.iter().cloned());
        if granted == 0 { Err(claim.no_seat()) } else { Ok(claim) }
    }

    async fn count_seats(&self, account: &Account) -> sqlx::Result<Seated> {
        // The claims come first: one that ends meanwhile has its row by then.
        let mut ids = account.claimed_seats.lock().clone();
        ids.extend(self.catalog.seated(&account.name, catalog::now()).await?);
        Ok(Seated { recount_at: ids.len() + RECOUNT_AFTER, ids })
    }

    fn check_stored(&self, account: &Account, what: &str) -> Result<()> {
        let Some(most) = account.quotas().stored_bytes else { return Ok(()) };
        let stored = self.stored_bytes(&account.name);
        if stored <= most {
            return Ok(());
        }
        let why = format!(
            "it stores {stored} bytes, and its quota is {most}; delete a paused sandbox, a snapshot or a template"
        );
        Err(account.refusal(what, why, "quota_stored_bytes"))
    }
}
