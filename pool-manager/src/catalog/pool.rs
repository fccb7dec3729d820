//! Connections to the catalog's database. In PostgreSQL each statement has a deadline, and each write checks the term.
//!
//! A server that has failed over may drop packets and never close a connection. So a connection whose statement is late,
//! or was given up, is closed at once, and the next statement gets a new one.

use std::{io, sync::Arc, time::Duration};

use futures_util::{
    FutureExt, StreamExt, TryFutureExt, TryStreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use sqlx::{
    Any, AnyPool, AssertSqlSafe, Either, Error, Execute, Executor, Result, Row, SqlStr,
    any::{AnyQueryResult, AnyRow, AnyStatement, AnyTypeInfo},
    pool::PoolConnection,
};

/// How long PostgreSQL gets for one statement, and a transaction for its next.
pub(super) const STATEMENT_TIMEOUT: Duration = Duration::from_secs(10);

type Step = Either<AnyQueryResult, AnyRow>;

#[derive(Debug, Clone)]
pub(super) struct Pool {
    connections: AnyPool,
    timeout: Option<Duration>,
    fence: Option<Arc<Fence>>,
}

/// What keeps a pool manager from writing once another has the lease.
#[derive(Debug)]
struct Fence {
    term: i64,
    /// Begins a transaction, and gives the lease's term in its last row.
    begin: String,
}

/// One connection, which is rolled back and returned to its pool when it is dropped.
#[derive(Debug)]
pub(super) struct Connection {
    /// `None` only while it is dropped.
    pooled: Option<PoolConnection<Any>>,
    timeout: Option<Duration>,
    is_in_transaction: bool,
    is_in_statement: bool,
}

impl Pool {
    /// A file cannot be cut off, so it has no deadline.
    pub(super) fn sqlite(connections: AnyPool) -> Self {
        Self { connections, timeout: None, fence: None }
    }

    pub(super) fn postgres(connections: AnyPool) -> Self {
        Self { connections, timeout: Some(STATEMENT_TIMEOUT), fence: None }
    }

    /// Runs every statement in a transaction that holds the lease's lock and has found `term` to be the lease's. Nothing
    /// outlasts the transaction, so this also holds behind a pooler that gives each transaction another session.
    pub(super) fn fenced(self, term: i64) -> Self {
        let milliseconds = STATEMENT_TIMEOUT.as_millis();
        let begin = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED;
             SET LOCAL synchronous_commit = on;
             SET LOCAL statement_timeout = {milliseconds};
             SET LOCAL idle_in_transaction_session_timeout = {milliseconds};
             SELECT 1 FROM pg_advisory_xact_lock_shared('lease'::regclass::oid::bigint);
             SELECT term FROM lease"
        );
        Self { fence: Some(Arc::new(Fence { term, begin })), ..self }
    }

    pub(super) async fn begin(&self) -> Result<Connection> {
        let mut connection = self.acquire().await?;
        connection.is_in_transaction = true;
        let Some(fence) = &self.fence else {
            connection.execute("BEGIN").await?;
            return Ok(connection);
        };
        let rows = connection.fetch_all(AssertSqlSafe(fence.begin.as_str())).await?;
        if rows.last().ok_or(Error::RowNotFound)?.try_get::<i64, _>("term")? != fence.term {
            return Err(Error::Io(io::Error::other("another pool manager has taken the lease")));
        }
        Ok(connection)
    }

    pub(super) async fn close(&self) {
        // What is not closed in good order by then is dropped.
        let _ = within(self.timeout, self.connections.close().map(Ok)).await;
    }

    async fn acquire(&self) -> Result<Connection> {
        let pooled = Some(self.connections.acquire().await?);
        Ok(Connection { pooled, timeout: self.timeout, is_in_transaction: false, is_in_statement: false })
    }

    async fn run<'q>(&self, query: impl Execute<'q, Any> + 'q) -> Result<Vec<Step>> {
        if self.fence.is_none() {
            return self.acquire().await?.run(query).await;
        }
        let mut transaction = self.begin().await?;
        let steps = transaction.run(query).await?;
        transaction.commit().await?;
        Ok(steps)
    }
}

impl Connection {
    pub(super) async fn commit(self) -> Result<()> {
        self.end("COMMIT").await
    }

    pub(super) async fn rollback(self) -> Result<()> {
        self.end("ROLLBACK").await
    }

    async fn end(mut self, statement: &'static str) -> Result<()> {
        self.run(statement).await?;
        self.is_in_transaction = false;
        Ok(())
    }

    /// Reads every row, since SQLite commits a lone statement only then.
    async fn run<'q>(&mut self, query: impl Execute<'q, Any> + 'q) -> Result<Vec<Step>> {
        let pooled = self.pooled.as_mut().filter(|_| !self.is_in_statement).ok_or(Error::PoolClosed)?;
        self.is_in_statement = true;
        let steps = within(self.timeout, pooled.fetch_many(query).try_collect::<Vec<_>>().map(Ok)).await?;
        self.is_in_statement = false;
        steps
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let Some(mut pooled) = self.pooled.take() else { return };
        if self.is_in_statement && self.timeout.is_some() {
            return drop(pooled.detach());
        }
        let (timeout, is_in_transaction) = (self.timeout, self.is_in_transaction);
        tokio::spawn(async move {
            // An error means that the transaction has ended already, or else the pool's own check fails too.
            if is_in_transaction && within(timeout, pooled.execute("ROLLBACK").map(Ok)).await.is_err() {
                return drop(pooled.detach());
            }
            let _ = within(timeout, pooled.return_to_pool().map(Ok)).await;
        });
    }
}

pub(super) async fn within<T>(timeout: Option<Duration>, work: impl Future<Output = Result<T>>) -> Result<T> {
    let Some(timeout) = timeout else { return work.await };
    let late = || io::Error::new(io::ErrorKind::TimedOut, format!("no answer within {} s", timeout.as_secs()));
    tokio::time::timeout(timeout, work).await.map_err(|_| late())?
}

/// Lets sqlx's queries run on a type that has `run`.
macro_rules! executor {
    ($type:ty) => {
        impl<'c> Executor<'c> for $type {
            type Database = Any;

            fn fetch_many<'e, 'q: 'e, E>(self, query: E) -> BoxStream<'e, Result<Step>>
            where
                'c: 'e,
                E: 'q + Execute<'q, Any>,
            {
                self.run(query).map_ok(|steps| stream::iter(steps).map(Ok)).try_flatten_stream().boxed()
            }

            fn fetch_optional<'e, 'q: 'e, E>(self, query: E) -> BoxFuture<'e, Result<Option<AnyRow>>>
            where
                'c: 'e,
                E: 'q + Execute<'q, Any>,
            {
                self.run(query).map_ok(|steps| steps.into_iter().find_map(Either::right)).boxed()
            }

            fn prepare_with<'e>(self, _: SqlStr, _: &'e [AnyTypeInfo]) -> BoxFuture<'e, Result<AnyStatement>>
            where
                'c: 'e,
            {
                async { Err(Error::InvalidArgument("a statement is prepared when it is first run".into())) }.boxed()
            }
        }
    };
}

executor!(&'c Pool);
executor!(&'c mut Connection);
