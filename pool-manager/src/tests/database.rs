//! Which database a test's catalog is in. The tests run on SQLite, and then one of them runs them again on PostgreSQL.

use std::{
    io::{BufRead, BufReader},
    path::Path,
    process::{Child, Command, Stdio},
    sync::LazyLock,
};

use hotbed_protocol::Secret;
use sqlx::{AnyConnection, AssertSqlSafe, Connection, Executor};

use crate::{
    OpenError,
    catalog::{Catalog, Lease},
};

const VARIABLE: &str = "TEST_ON_POSTGRES";

/// It ends with its standard input, and so with this process.
static SERVER: LazyLock<(String, Child)> = LazyLock::new(|| {
    let mut script = Command::new("../scripts/postgres");
    let (mut server, mut url) = (script.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap(), String::new());
    assert!(BufReader::new(server.stdout.take().unwrap()).read_line(&mut url).unwrap() > 0, "no PostgreSQL");
    (url.trim().into(), server)
});

pub(crate) fn is_postgres() -> bool {
    std::env::var_os(VARIABLE).is_some()
}

/// Of a schema that belongs to this directory.
pub(crate) async fn url(dir: &Path) -> Secret {
    sqlx::any::install_default_drivers();
    let schema = format!("s{}", &blake3::hash(dir.as_os_str().as_encoded_bytes()).to_hex()[..16]);
    let mut connection = AnyConnection::connect(&SERVER.0).await.unwrap();
    connection.execute(AssertSqlSafe(format!("CREATE SCHEMA IF NOT EXISTS {schema}"))).await.unwrap();
    format!("{}?options[search_path]={schema}", SERVER.0).into()
}

/// The catalog of a directory. In PostgreSQL it is taken from whoever has it.
pub(crate) async fn open(dir: &Path, is_postgres: bool) -> Result<Catalog, OpenError> {
    if !is_postgres {
        return Catalog::open(dir).await;
    }
    let url = url(dir).await;
    let lease = Lease::open(&url).await?;
    Catalog::open_shared(&url, lease.take(lease.read().await?, None).await?.unwrap()).await
}

#[test]
fn the_other_tests_pass_on_postgresql_too() {
    let mut again = Command::new(std::env::current_exe().unwrap());
    let own = ["postgresql", "the_file", "cluster::"].map(|words| ["--skip", words]);
    let output = again.env(VARIABLE, "1").arg("tests::").args(own.as_flattened()).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && said.contains("catalog::tests::"), "{said}");
}
