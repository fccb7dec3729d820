//! The nftables ruleset of a VM's namespace.
//!
//! It drops what is spoofed, refuses what the node denies, and hands the runner each first packet of a connection, each
//! datagram and each ping. It is the same in every namespace, so a sandbox's own rules are the runner's to apply.

use std::ffi::CStr;

use hotbed_protocol::guest::{GUEST_ADDR, HOST_ADDR};
use ipnet::Ipv4Net;
use netlink_bindings::{
    nftables::{Chained, CmpOps, MetaKeys, Nfgenmsg, PayloadBase, PushExprListAttrs, Registers, VerdictCode},
    traits::{NetlinkChained, Pusher},
    utils::{finalize_nested_header, push_nested_header},
};

use super::{
    link::LISTENER_PORT,
    netfilter::{QUEUE, push_attribute},
    packet::{ECHO_REQUEST, ICMP, TCP, TCP_ACK, TCP_SYN, UDP, Unreachable},
    policy::{DNS_PORT, NodePolicy},
};

const TABLE: &CStr = c"hotbed";
const FROM_GUEST: &CStr = c"from_guest";
const RELAY: &CStr = c"relay";
const REFUSE: &CStr = c"refuse";
const REGISTER: u32 = Registers::Reg1 as u32;

/// Kernels have one or both of two ways to put a packet in a queue.
#[derive(Debug, Clone, Copy)]
pub(super) enum Queueing {
    Native,
    Xtables,
}

/// One of the kernel's expressions. Loads, masks and comparisons all use the same register.
#[derive(Clone)]
enum Op {
    LoadProtocol,
    Load(PayloadBase, u32, u32),
    Mask(Vec<u8>),
    Compare(CmpOps, Vec<u8>),
    Verdict(VerdictCode),
    Goto(&'static CStr),
    Reject(libc::c_int),
    /// Makes the runner's listener the packet's socket.
    Divert,
    Queue(Queueing),
}

/// One transaction, which replaces the table that an earlier runner may have left.
pub(super) fn encode(policy: &NodePolicy, queueing: Queueing) -> Vec<u8> {
    let family = Nfgenmsg { nfgen_family: libc::NFPROTO_IPV4 as u8, ..Default::default() };
    let (mut batch, mut subsystem) = (Chained::new(0), Nfgenmsg::new());
    subsystem.set_res_id(libc::NFNL_SUBSYS_NFTABLES as u16);
    batch.request().op_batch_begin_do(&subsystem);
    batch.request().set_create().op_newtable_do(&family).encode().push_name(TABLE);
    batch.request().op_deltable_do(&family).encode().push_name(TABLE);
    batch.request().set_create().op_newtable_do(&family).encode().push_name(TABLE);
    for chain in [RELAY, REFUSE] {
        batch.request().set_create().op_newchain_do(&family).encode().push_table(TABLE).push_name(chain);
    }
    (batch.request().set_create().op_newchain_do(&family).encode().push_table(TABLE).push_name(FROM_GUEST))
        .push_type(c"filter")
        .push_policy(VerdictCode::Drop as u32)
        .nested_hook()
        .push_num(libc::NF_INET_PRE_ROUTING as u32)
        .push_priority(libc::NF_IP_PRI_MANGLE);
    for (chain, ops, comment) in rules(policy, queueing) {
        let mut request = batch.request().set_create().set_append().op_newrule_do(&family);
        let comment = [&[0, comment.len() as u8 + 1], comment.as_bytes(), &[0]].concat();
        let list = request.encode().push_table(TABLE).push_chain(chain).push_userdata(&comment).nested_expressions();
        ops.iter().fold(list, push);
    }
    batch.request().op_batch_end_do(&subsystem);
    batch.finalize().payload().to_vec()
}

fn rules(policy: &NodePolicy, queueing: Queueing) -> Vec<(&'static CStr, Vec<Op>, &str)> {
    use {CmpOps::*, Op::*, PayloadBase::*};

    let protocol = |number| vec![LoadProtocol, Compare(Eq, vec![number])];
    let to_port = |port: u16| vec![Load(TransportHeader, 2, 2), Compare(Eq, port.to_be_bytes().into())];
    let to_range = |range: Ipv4Net| {
        let (mask, network) = (range.netmask().octets(), range.network().octets());
        vec![Load(NetworkHeader, 16, 4), Mask(mask.into()), Compare(Eq, network.into())]
    };
    let spoofed = vec![Load(NetworkHeader, 12, 4), Compare(Neq, GUEST_ADDR.octets().into())];
    let not_first = vec![Load(TransportHeader, 13, 1), Mask(vec![TCP_SYN | TCP_ACK]), Compare(Neq, vec![TCP_SYN])];
    let ping = vec![Load(TransportHeader, 0, 1), Compare(Eq, vec![ECHO_REQUEST])];
    let rule =
        |chain, matches: &[Vec<Op>], action, comment| (chain, [matches.concat(), vec![action]].concat(), comment);

    let mut rules = vec![
        rule(FROM_GUEST, &[spoofed], Verdict(VerdictCode::Drop), "spoofed"),
        rule(FROM_GUEST, &[protocol(TCP), not_first], Verdict(VerdictCode::Accept), "reset unless a socket has it"),
        rule(FROM_GUEST, &[to_range(HOST_ADDR.into()), to_port(DNS_PORT)], Goto(RELAY), "DNS"),
    ];
    rules.extend(policy.entries.iter().map(|entry| {
        let matches = [to_range(entry.range), entry.port.map(to_port).unwrap_or_default()];
        rule(FROM_GUEST, &matches, Goto(if entry.allows { RELAY } else { REFUSE }), &*entry.name)
    }));
    rules.extend([
        rule(FROM_GUEST, &[], Goto(RELAY), "the internet"),
        rule(RELAY, &[protocol(TCP), vec![Divert]], Queue(queueing), "the runner decides"),
        rule(RELAY, &[protocol(TCP)], Verdict(VerdictCode::Drop), "no runner yet, so the guest tries again"),
        rule(RELAY, &[protocol(UDP)], Queue(queueing), "the runner decides"),
        rule(RELAY, &[protocol(ICMP), ping], Queue(queueing), "the runner decides"),
        rule(RELAY, &[], Goto(REFUSE), "other protocols"),
        rule(REFUSE, &[protocol(TCP)], Reject(libc::NFT_REJECT_TCP_RST), "connection refused"),
        rule(REFUSE, &[], Reject(libc::NFT_REJECT_ICMP_UNREACH), "prohibited"),
    ]);
    rules
}

fn push<P: Pusher>(mut list: PushExprListAttrs<P>, op: &Op) -> PushExprListAttrs<P> {
    if let Op::Divert = op {
        let port = list.nested_elem().nested_data_immediate().push_dreg(REGISTER).nested_data();
        list = port.push_value(&LISTENER_PORT.to_be_bytes()).end_nested().end_nested().end_nested();
    }
    let item = list.nested_elem();
    let verdict = |item: netlink_bindings::nftables::PushExprAttrs<_>, code: VerdictCode| {
        let data = item.nested_data_immediate().push_dreg(Registers::RegVerdict as u32).nested_data();
        data.nested_verdict().push_code(code as u32)
    };
    let done = match op {
        Op::LoadProtocol => item.nested_data_meta().push_dreg(REGISTER).push_key(MetaKeys::L4Proto as u32).end_nested(),
        Op::Load(base, offset, len) => {
            let load = item.nested_data_payload().push_dreg(REGISTER).push_base(*base as u32);
            load.push_offset(*offset).push_len(*len).end_nested()
        }
        Op::Mask(mask) => {
            let bitwise = item.nested_data_bitwise().push_sreg(REGISTER).push_dreg(REGISTER);
            let bitwise = bitwise.push_len(mask.len() as u32).nested_mask().push_value(mask).end_nested();
            bitwise.nested_xor().push_value(&vec![0; mask.len()]).end_nested().end_nested()
        }
        Op::Compare(how, value) => {
            let compare = item.nested_data_cmp().push_sreg(REGISTER).push_op(*how as u32);
            compare.nested_data().push_value(value).end_nested().end_nested()
        }
        Op::Verdict(code) => verdict(item, *code).end_nested().end_nested().end_nested(),
        Op::Goto(chain) => verdict(item, VerdictCode::Goto).push_chain(chain).end_nested().end_nested().end_nested(),
        Op::Reject(how) => {
            item.nested_data_reject().push_type(*how as u32).push_icmp_code(Unreachable::Prohibited as u8).end_nested()
        }
        Op::Divert => {
            item.nested_data_tproxy().push_family(libc::NFPROTO_IPV4 as u32).push_reg_port(REGISTER).end_nested()
        }
        Op::Queue(Queueing::Xtables) => {
            // The first queue, how many there are, flags and padding.
            let info = [QUEUE, 1, 0, 0].map(u16::to_ne_bytes).concat();
            item.nested_data_target().push_name(c"NFQUEUE").push_rev(3).push_info(&info).end_nested()
        }
        Op::Queue(Queueing::Native) => {
            // The bindings lack this expression.
            const NFTA_EXPR_DATA: u16 = 2;
            const NFTA_QUEUE_NUM: libc::c_int = 1;
            let mut item = item.push_name(c"queue");
            let data = push_nested_header(item.as_vec_mut(), NFTA_EXPR_DATA);
            push_attribute(item.as_vec_mut(), NFTA_QUEUE_NUM, &QUEUE.to_be_bytes());
            finalize_nested_header(item.as_vec_mut(), data);
            return item.end_nested();
        }
    };
    done.end_nested()
}
