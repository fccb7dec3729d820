//! Builds envd as a static program and names it in `ENVD_PATH`, so that `hotbed` can carry it into its guests.
//!
//! It also lists the files below `templates/` in `$OUT_DIR/templates.rs`, for `hotbed template install`.
//!
//! A packager who builds envd apart sets `ENVD_BINARY` to the absolute path of that file.

use std::{
    env,
    error::Error,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

const TARGET: &str = "x86_64-unknown-linux-gnu";
/// What the outer cargo or clippy sets for its own build, and would make the inner one differ from run to run.
const OUTER_VARIABLES: [&str; 6] = [
    "RUSTC_WORKSPACE_WRAPPER",
    "CLIPPY_ARGS",
    "CLIPPY_CONF_DIR",
    "RUSTFLAGS",
    "CARGO_BUILD_BUILD_DIR",
    "CARGO_INCREMENTAL",
];

fn main() -> Result<(), Box<dyn Error>> {
    list_templates()?;
    if env::var_os("CARGO_FEATURE_SERVER").is_none() {
        return Ok(());
    }
    if env::var("CARGO_CFG_TARGET_OS")? != "linux" || env::var("CARGO_CFG_TARGET_ARCH")? != "x86_64" {
        return Err("a node needs Linux on x86-64; for the client alone, add --no-default-features".into());
    }
    println!("cargo::rerun-if-env-changed=ENVD_BINARY");
    let envd = match env::var_os("ENVD_BINARY") {
        Some(path) => {
            let path = PathBuf::from(path);
            if !path.is_absolute() || !path.is_file() {
                return Err(format!("ENVD_BINARY must be the absolute path of a file, not {}", path.display()).into());
            }
            println!("cargo::rerun-if-changed={}", path.display());
            path
        }
        None => build()?,
    };
    println!("cargo::rustc-env=ENVD_PATH={}", envd.display());
    Ok(())
}

fn list_templates() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../templates");
    let root = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("../templates");
    let (mut rows, mut folders) = (Vec::new(), Vec::from_iter(root.exists().then(|| root.clone())));
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            if path.is_file() {
                // Git keeps only whether a file is executable.
                let mode = if path.metadata()?.permissions().mode() & 0o100 == 0 { 0o644 } else { 0o755 };
                let name = path.strip_prefix(&root)?;
                let file = format!(r#"concat!(env!("CARGO_MANIFEST_DIR"), "/../templates/", {name:?})"#);
                rows.push(format!("({name:?}, {mode:#o}, include_bytes!({file})),\n"));
            } else if !path.ends_with("__pycache__") {
                folders.push(path);
            }
        }
    }
    rows.sort();
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("templates.rs"), format!("&[\n{}]", rows.concat()))?)
}

fn build() -> Result<PathBuf, Box<dyn Error>> {
    let workspace = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("..");
    for source in ["envd", "protocol", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={}", workspace.join(source).display());
    }

    // OUT_DIR is <target>/<profile>/build/<package>/out. A folder beside the profiles serves them all, and is clear of
    // the lock that the outer cargo holds.
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let target_dir = out_dir.ancestors().nth(4).ok_or("OUT_DIR is not inside a target folder")?.join("envd");

    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.current_dir(&workspace);
    cargo.args(["build", "--locked", "--release", "--package", "hotbed-envd", "--target", TARGET, "--target-dir"]);
    cargo.arg(&target_dir);
    for variable in OUTER_VARIABLES {
        cargo.env_remove(variable);
    }
    // Every guest holds envd in memory and never pages it out, so it is built small. A fixed address spares it the
    // relocations that would dirty its pages.
    cargo.env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static");
    cargo.env("CARGO_PROFILE_RELEASE_STRIP", "symbols").env("CARGO_PROFILE_RELEASE_LTO", "fat");
    if !cargo.status()?.success() {
        return Err("envd did not build; the output of its cargo is above".into());
    }
    Ok(target_dir.join(TARGET).join("release/hotbed-envd"))
}
