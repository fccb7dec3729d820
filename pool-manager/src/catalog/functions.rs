//! Functions, their versions and their schedules.

use std::collections::{BTreeMap, BTreeSet};

use hotbed_protocol::api::{ChangeFunction, FunctionSettings, ProgramSpec, Schedule, Traffic};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::{AssertSqlSafe, Result, Row, query};

use super::{
    Catalog, Columns, Draft, Kind, NewInvocation,
    builds::add_draft,
    invocations::add_invocation,
    pool::Connection,
    templates::{NewTemplate, add_template},
    to_json,
};

#[derive(Debug, Clone)]
pub(crate) struct Function {
    /// Also that of its template.
    pub(crate) id: String,
    pub(crate) tenant: String,
    pub(crate) name: String,
    pub(crate) settings: FunctionSettings,
    pub(crate) traffic: Traffic,
    /// The versions that have had traffic, and were not rolled back from.
    pub(crate) served: BTreeSet<u32>,
    pub(crate) last_version: u32,
    pub(crate) versions: BTreeMap<u32, Version>,
    pub(crate) created_at: Timestamp,
}

#[derive(Debug, Clone)]
pub(crate) struct Version {
    pub(crate) number: u32,
    pub(crate) build_id: String,
    /// With every default filled in.
    pub(crate) program: ProgramSpec,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) secret_names: Vec<String>,
    /// Encrypted.
    pub(crate) secrets: String,
    /// Until it is done.
    pub(crate) rollout: Option<Rollout>,
}

/// What changes when a version is ready. It is stored as JSON.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Rollout {
    pub(crate) settings: ChangeFunction,
    pub(crate) traffic: u32,
}

impl Function {
    /// What follows `fn-` in its host name.
    pub(crate) fn label(&self) -> String {
        format!("{}-{}", self.name, self.tenant)
    }
}

impl Catalog {
    /// One function, or every tenant's, by id.
    pub(crate) async fn functions(&self, only: Option<&str>) -> Result<BTreeMap<String, Function>> {
        let select = |table: &str, id_column: &str| match only {
            Some(id) => query(AssertSqlSafe(format!("SELECT * FROM {table} WHERE {id_column} = $1"))).bind(id),
            None => query(AssertSqlSafe(format!("SELECT * FROM {table}"))),
        };
        let (mut tx, mut functions) = (self.readers.begin().await?, BTreeMap::new());
        for row in select("functions", "id").fetch_all(&mut tx).await? {
            let function = Function {
                id: row.try_get("id")?,
                tenant: row.try_get("tenant_id")?,
                name: row.try_get("name")?,
                settings: row.json("settings")?,
                traffic: row.json("traffic")?,
                served: row.json("served")?,
                last_version: row.number("last_version")?,
                versions: BTreeMap::new(),
                created_at: row.time("created_at")?,
            };
            functions.insert(function.id.clone(), function);
        }
        for row in select("function_versions", "function_id").fetch_all(&mut tx).await? {
            let Some(function) = functions.get_mut(row.try_get::<&str, _>("function_id")?) else { continue };
            let version = Version {
                number: row.number("number")?,
                build_id: row.try_get("build_id")?,
                program: row.json("program")?,
                env: row.json("env")?,
                secret_names: row.json("secret_names")?,
                secrets: row.try_get("secrets")?,
                rollout: row.nullable("rollout", Columns::json)?,
            };
            function.versions.insert(version.number, version);
        }
        tx.commit().await.map(|()| functions)
    }

    /// Adds a version with its build, and with its first version the function.
    pub(crate) async fn open_version(&self, function: &Function, version: &Version, build: &Draft) -> Result<()> {
        let (mut tx, Function { id, tenant, .. }) = (self.writer.begin().await?, function);
        if version.number == 1 {
            add_template(
                &mut tx,
                &NewTemplate { id: id.clone(), tenant, name: None, kind: Kind::Function, parent: None },
            )
            .await?;
        }
        query(
            "INSERT INTO functions (id, tenant_id, name, label, settings, traffic, served, last_version, created_at)
             VALUES ($1, $2, $3, $4, $5, '{}', '[]', $6, $7) ON CONFLICT (id) DO UPDATE SET last_version = $6",
        )
        .bind(id)
        .bind(tenant)
        .bind(&function.name)
        .bind(function.label())
        .bind(to_json(&function.settings)?)
        .bind(i64::from(version.number))
        .bind(function.created_at.as_microsecond())
        .execute(&mut tx)
        .await?;
        add_draft(&mut tx, tenant, id, build).await?;
        query(
            "INSERT INTO function_versions (tenant_id, function_id, number, build_id, program, env, secret_names,
                                            secrets, rollout)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)",
        )
        .bind(tenant)
        .bind(id)
        .bind(i64::from(version.number))
        .bind(&build.id)
        .bind(to_json(&version.program)?)
        .bind(to_json(&version.env)?)
        .bind(to_json(&version.secret_names)?)
        .bind(&version.secrets)
        .bind(version.rollout.as_ref().map(to_json).transpose()?)
        .execute(&mut tx)
        .await?;
        tx.commit().await
    }

    /// Stores a function's settings and traffic, and which rollouts are done. `first_runs` has a time for each of its
    /// schedules, which counts only for a new one.
    pub(crate) async fn store_function(&self, function: &Function, first_runs: &[Timestamp]) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        query("UPDATE functions SET settings = $2, traffic = $3, served = $4 WHERE id = $1")
            .bind(&function.id)
            .bind(to_json(&function.settings)?)
            .bind(to_json(&function.traffic)?)
            .bind(to_json(&function.served)?)
            .execute(&mut tx)
            .await?;
        for version in function.versions.values().filter(|version| version.rollout.is_none()) {
            let update =
                query("UPDATE function_versions SET rollout = NULL WHERE build_id = $1 AND rollout IS NOT NULL");
            update.bind(&version.build_id).execute(&mut tx).await?;
        }
        let known = due_times(&mut tx, &function.id).await?;
        query("DELETE FROM schedules WHERE function_id = $1").bind(&function.id).execute(&mut tx).await?;
        for (schedule, first_run) in function.settings.schedules.iter().zip(first_runs) {
            let digest = digest(schedule)?;
            query(
                "INSERT INTO schedules (tenant_id, function_id, schedule, due_at, digest)
                 SELECT tenant_id, id, $2, $3, $4 FROM functions WHERE id = $1 ON CONFLICT DO NOTHING",
            )
            .bind(&function.id)
            .bind(to_json(schedule)?)
            .bind(known.get(&digest).unwrap_or(first_run).as_microsecond())
            .bind(digest)
            .execute(&mut tx)
            .await?;
        }
        tx.commit().await
    }

    /// When each of a function's schedules is due.
    pub(crate) async fn next_runs(&self, function: &Function) -> Result<Vec<Timestamp>> {
        if function.settings.schedules.is_empty() {
            return Ok(Vec::new());
        }
        let known = due_times(&mut self.readers.begin().await?, &function.id).await?;
        Ok(function.settings.schedules.iter().filter_map(|it| known.get(&digest(it).ok()?).copied()).collect())
    }

    /// The schedules that are due, each with its function's id and its time.
    pub(crate) async fn due_schedules(&self, now: Timestamp) -> Result<Vec<(String, Schedule, Timestamp)>> {
        let select = query("SELECT * FROM schedules WHERE due_at <= $1 ORDER BY due_at LIMIT 1000");
        let rows = select.bind(now.as_microsecond()).fetch_all(&self.readers).await?;
        rows.iter().map(|row| Ok((row.try_get("function_id")?, row.json("schedule")?, row.time("due_at")?))).collect()
    }

    /// Moves a schedule on from one time to the next and stores its invocation, both or neither.
    pub(crate) async fn fire(&self, schedule: &Schedule, times: [Timestamp; 2], new: &NewInvocation<'_>) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        let update = query("UPDATE schedules SET due_at = $4 WHERE function_id = $1 AND digest = $2 AND due_at = $3");
        let update = update.bind(new.function_id).bind(digest(schedule)?);
        let update = update.bind(times[0].as_microsecond()).bind(times[1].as_microsecond());
        if update.execute(&mut tx).await?.rows_affected() > 0 {
            add_invocation(&mut tx, new).await?;
        }
        tx.commit().await
    }
}

fn digest(schedule: &Schedule) -> Result<String> {
    Ok(blake3::hash(to_json(schedule)?.as_bytes()).to_string())
}

async fn due_times(connection: &mut Connection, function_id: &str) -> Result<BTreeMap<String, Timestamp>> {
    let select = query("SELECT digest, due_at FROM schedules WHERE function_id = $1").bind(function_id);
    select.fetch_all(connection).await?.iter().map(|row| Ok((row.try_get("digest")?, row.time("due_at")?))).collect()
}
