//! Ending the TCP connections that a restored guest's programs still believe in.
//!
//! Their other ends are gone, and a program that only reads would wait forever. So each socket is made to send a packet,
//! which the host answers with a reset unless it knows the connection. One that is alive comes to no harm.

use std::{
    collections::BTreeSet,
    fs, io,
    net::{Ipv4Addr, SocketAddrV4},
    sync::Arc,
    time::Duration,
};

use hotbed_protocol::guest::{CONTROL_PORT, ENVD_PORT, GUEST_ADDR};
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, ipproto, sendto, socket_with};
use tokio::time::sleep;

use crate::guest::Guest;

/// Keeps this out of the way of a new sandbox's first command.
const DELAY: Duration = Duration::from_millis(250);
/// The waits before a connection that is still there is probed again. A packet may be lost, and a socket answers no
/// probe within 500 ms of the last (`tcp_invalid_ratelimit`), which may have come at the end of the earlier life.
const REPEATS: [Duration; 3] = [Duration::from_millis(750), Duration::from_secs(3), Duration::from_secs(12)];
/// ESTABLISHED, FIN_WAIT1, FIN_WAIT2 and CLOSE_WAIT, as `/proc/net/tcp` shows them.
const OPEN_STATES: [&str; 4] = ["01", "04", "05", "08"];
/// How `/proc/net/tcp6` starts an IPv4 address.
const MAPPED: &str = "0000000000000000FFFF0000";

/// The local one is first.
type Ends = (SocketAddrV4, SocketAddrV4);

/// Call it when a life begins.
pub(super) fn end_connections_soon(guest: &Arc<Guest>) {
    if guest.life().rehearsal {
        return;
    }
    let guest = guest.clone();
    tokio::spawn(async move {
        if let Err(error) = end_connections().await {
            guest.log.warn("cannot end the connections of the earlier life", [("error", error.to_string())]);
        }
    });
}

async fn end_connections() -> io::Result<()> {
    sleep(DELAY).await;
    let mut left = open_connections()?;
    let mut sent = probe(&left);
    for wait in REPEATS {
        if left.is_empty() {
            return Ok(());
        }
        sleep(wait).await;
        left = &left & &open_connections()?;
        sent = probe(&left);
    }
    sent
}

fn open_connections() -> io::Result<BTreeSet<Ends>> {
    // A kernel without IPv6 has no second table.
    let table = fs::read_to_string("/proc/net/tcp")? + &fs::read_to_string("/proc/net/tcp6").unwrap_or_default();
    Ok(table.lines().filter_map(over_the_link).collect())
}

fn probe(connections: &BTreeSet<Ends>) -> io::Result<()> {
    if connections.is_empty() {
        return Ok(());
    }
    let raw = socket_with(AddressFamily::INET, SocketType::RAW, SocketFlags::CLOEXEC, Some(ipproto::RAW))?;
    for &(local, remote) in connections {
        sendto(&raw, &syn(remote, local), SendFlags::DONTWAIT, &local)?;
    }
    Ok(())
}

/// The two ends of the connection on this line, if it is open, leaves the guest and is not envd's own.
fn over_the_link(line: &str) -> Option<Ends> {
    let end = |text: &str| {
        let (address, port) = text.strip_prefix(MAPPED).unwrap_or(text).split_once(':')?;
        let address = u32::from_str_radix(address, 16).ok().filter(|_| address.len() == 8)?;
        Some(SocketAddrV4::new(Ipv4Addr::from(address.to_ne_bytes()), u16::from_str_radix(port, 16).ok()?))
    };
    let mut fields = line.split_ascii_whitespace().skip(1);
    let (local, remote, state) = (end(fields.next()?)?, end(fields.next()?)?, fields.next()?);
    let leaves = *local.ip() == GUEST_ADDR && *remote.ip() != GUEST_ADDR;
    (leaves && OPEN_STATES.contains(&state) && ![ENVD_PORT, CONTROL_PORT].contains(&local.port()))
        .then_some((local, remote))
}

/// An open socket answers any SYN with an acknowledgement (RFC 5961). The kernel completes the IP header.
fn syn(from: SocketAddrV4, to: SocketAddrV4) -> Vec<u8> {
    const TCP: u8 = libc::IPPROTO_TCP as u8;
    let addresses = [from.ip().octets(), to.ip().octets()].concat();
    let mut tcp = [&from.port().to_be_bytes()[..], &to.port().to_be_bytes(), &[0; 8], &[0x50, 0x02], &[0; 6]].concat();
    let summed = [&addresses[..], &[0, TCP, 0, tcp.len() as u8], &tcp].concat();
    let sum: u32 = summed.as_chunks().0.iter().map(|&word| u32::from(u16::from_be_bytes(word))).sum();
    // A sum in ones' complement is the remainder by 0xffff.
    tcp[16..18].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());
    [&[0x45, 0, 0, 0, 0, 0, 0, 0, 64, TCP, 0, 0], &addresses[..], &tcp].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_open_connections_over_the_link_are_probed() {
        let ends = Some(("198.18.0.2:40000".parse().unwrap(), "203.0.113.1:443".parse().unwrap()));
        assert_eq!(over_the_link("  0: 020012C6:9C40 017100CB:01BB 01 00000000:00000000"), ends);
        assert_eq!(over_the_link(&format!("1: {MAPPED}020012C6:9C40 {MAPPED}017100CB:01BB 01")), ends);
        for line in [
            "  sl  local_address rem_address   st",
            "0: 020012C6:9C40 00000000:0000 0A",
            "0: 0100007F:9C40 0100007F:01BB 01",
            "0: 020012C6:9C40 020012C6:01BB 01",
            "0: 020012C6:C33F 010012C6:9C40 01",
        ] {
            assert_eq!(over_the_link(line), None, "{line}");
        }
    }
}
