//! envd, the first process of every guest. It boots the guest, then serves clients and the host until the VM ends.
//!
//! One thread does all that cannot block: sockets, pipes, the control channel. Whatever touches the user's file
//! systems or starts a program runs on tokio's blocking threads, since user code can make either hang.

mod accounts;
mod body;
mod boot;
mod builder;
mod cgroup;
mod clients;
mod clock;
mod connections;
mod control;
mod descriptor;
mod files;
mod filesystem;
mod guest;
mod hostname;
mod lambda;
mod link;
mod log;
mod metrics;
mod paths;
mod process;
mod relay;
mod rpc;
mod server;
mod toolkit;
mod variables;

use std::{
    convert::Infallible,
    io::{self, Write},
    process::ExitCode,
    sync::Arc,
    time::Duration,
};

use hotbed_protocol::guest::{CONTROL_PORT, RELAY_PORT};
use rustix::system::{RebootCommand, reboot};

use crate::{
    boot::{BootError, Step},
    connections::HostListener,
    guest::Guest,
    relay::Relay,
};

fn main() -> ExitCode {
    // Anywhere else, booting would take over a machine that is in use.
    if std::process::id() != 1 {
        complain("this program is the init of a Hotbed guest, and runs nowhere else");
        return ExitCode::FAILURE;
    }
    let Err(error) = run();
    complain(&error.to_string());
    // Both VMMs exit when their guest restarts, which is how the host learns of the failure.
    let _ = reboot(RebootCommand::Restart);
    ExitCode::FAILURE
}

fn run() -> Result<Infallible, BootError> {
    tune_allocator();
    boot::begin()?;
    if builder::is_wanted()? {
        return builder::serve();
    }
    boot::enter_image()?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(2 * server::MAX_CONNECTIONS)
        .thread_keep_alive(Duration::from_secs(600))
        .thread_name("envd")
        .build()
        .step("start the runtime")?;
    runtime.block_on(async {
        let guest = Arc::new(Guest::new()?);
        // Every clone of a snapshot would otherwise write the boot's changes to a disk of its own.
        rustix::fs::sync();
        guest.processes.start_reaping().step("listen for ended processes")?;
        let host = HostListener::bind(CONTROL_PORT).step("listen for the host")?;
        tokio::spawn(guest.clone().keep_house());
        tokio::spawn(variables::serve(variables::bind().step("offer the variables")?, guest.clone()));
        let (relay, relayed) = (Arc::new(Relay), HostListener::bind(RELAY_PORT).step("listen for the host")?);
        tokio::spawn(relay.clone().serve(relayed, guest.clone()));
        tokio::spawn(server::serve(guest.clone(), relay));
        Ok(control::serve(host, guest).await)
    })
}

/// Page faults are dear in a restored VM, so all threads share one heap, and it keeps the buffers of a transfer
/// instead of mapping each anew.
fn tune_allocator() {
    for (setting, value) in
        [(libc::M_ARENA_MAX, 1), (libc::M_MMAP_THRESHOLD, 1 << 20), (libc::M_TRIM_THRESHOLD, 2 << 20)]
    {
        // SAFETY: mallopt takes no pointers, and no other thread exists yet.
        unsafe { libc::mallopt(setting, value) };
    }
}

fn complain(message: &str) {
    let _ = writeln!(io::stderr(), "envd: {message}");
}
