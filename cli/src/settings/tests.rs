//! The settings' sources, their order, and their errors.

use std::io::Write;

use serde_json::json;
use tempfile::NamedTempFile;

use super::*;

const SHIPPED: &str = include_str!("../../../hotbed.toml");

/// The settings as JSON, or the error with `FILE` for the file's name.
fn load(text: impl AsRef<[u8]>, variables: &[(&str, &str)], flags: &[Flag]) -> Result<serde_json::Value, String> {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(text.as_ref()).unwrap();
    let variables = variables.iter().map(|(name, value)| (name.into(), value.into()));
    match Settings::merge(Some(file.path()), variables, flags) {
        Ok(settings) => Ok(serde_json::to_value(settings).unwrap()),
        Err(error) => Err(error.to_string().replace(file.path().to_str().unwrap(), "FILE")),
    }
}

fn file_error(text: impl AsRef<[u8]>) -> String {
    load(text, &[], &[]).unwrap_err()
}

fn variable_error(name: &str, value: &str) -> String {
    load("", &[(name, value)], &[]).unwrap_err()
}

#[test]
fn the_shipped_file_equals_the_defaults() {
    assert_eq!(load(SHIPPED, &[], &[]).unwrap(), serde_json::to_value(Settings::default()).unwrap());
}

#[test]
fn the_shipped_file_names_every_key_and_its_examples_load() {
    let uncomment =
        |line: &'static str| line.strip_prefix("# ").filter(|rest| rest.split(' ').nth(1) == Some("=")).unwrap_or(line);
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(SHIPPED.lines().map(uncomment).collect::<Vec<_>>().join("\n").as_bytes()).unwrap();
    let named: Vec<_> = file::read(file.path(), &keys::all()).unwrap().into_iter().map(|set| set.key).collect();
    let missing: Vec<_> = keys::all().into_iter().filter(|key| !named.contains(key)).collect();
    assert_eq!(missing, []);
}

#[test]
fn no_two_keys_share_a_variable() {
    let names: std::collections::BTreeSet<_> = keys::all().iter().map(Key::variable).collect();
    assert_eq!(names.len(), keys::all().len());
    assert!(names.contains("HOTBED_GUEST_ASSETS_DIR") && !names.contains(variables::CONFIG));
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let text = "[edge]\nlisten = '127.0.0.1:1'\npool_manager = '127.0.0.1:1'\nthreads = 1";
    let variables =
        [("HOTBED_EDGE_LISTEN", "127.0.0.1:2"), ("HOTBED_EDGE_POOL_MANAGER", "127.0.0.1:2"), ("OTHER", "x")];
    let flag = Flag { name: "--listen", key: "edge.listen", value: "127.0.0.1:3".into() };
    let edge = &load(text, &variables, &[flag]).unwrap()["edge"];
    assert_eq!(
        json!([edge["threads"], edge["pool_manager"], edge["listen"]]),
        json!([1, "127.0.0.1:2", "127.0.0.1:3"])
    );
}

#[test]
fn a_variable_is_read_as_the_type_of_its_key() {
    for (name, text, pointer, expected) in [
        ("HOTBED_GUEST_VCPUS", " 4\r", "/guest/vcpus", json!(4)),
        ("HOTBED_GUEST_VCPUS", "", "/guest/vcpus", json!(2)),
        ("HOTBED_CLUSTER_TOKEN", "12345", "/cluster_token", json!("12345")),
        ("HOTBED_RUNNER_VMM", "qemu", "/runner/vmm", json!("qemu")),
        ("HOTBED_GUEST_PACKAGES", "jq", "/guest/packages", json!(["jq"])),
        ("HOTBED_GUEST_PACKAGES", "jq, g++", "/guest/packages", json!(["jq", "g++"])),
        ("HOTBED_GUEST_PACKAGES", "['jq']", "/guest/packages", json!(["jq"])),
        ("HOTBED_POOL_MANAGER_POOL_SIZES", "{ base = 8 }", "/pool_manager/pool_sizes", json!({"base": 8})),
    ] {
        assert_eq!(load("", &[(name, text)], &[]).unwrap().pointer(pointer), Some(&expected), "{name}={text}");
    }
}

#[test]
fn an_unknown_key_is_answered_with_its_line_and_the_nearest_known_one() {
    for (text, expected) in [
        ("\n[guest]\nvcpu = 1", r#"FILE, line 3: unknown key "guest.vcpu"; did you mean "vcpus"?"#),
        ("[guest]\nmemory = 1", r#"FILE, line 2: unknown key "guest.memory"; did you mean "memory_mib"?"#),
        ("[runner]\nlistn = 1", r#"FILE, line 2: unknown key "runner.listn"; did you mean "listen"?"#),
        ("listen = 1", r#"FILE, line 1: unknown key "listen"; did you mean "listen" under [edge]?"#),
        ("[guest]\nlog = 1", r#"FILE, line 2: unknown key "guest.log"; did you mean "log" above the first section?"#),
        ("[pool-manager]", "FILE, line 1: unknown section [pool-manager]; did you mean [pool_manager]?"),
        ("edge = 1", "FILE, line 1: edge is a section; write [edge] above its keys"),
    ] {
        assert_eq!(file_error(text), expected);
    }
}

#[test]
fn an_unknown_variable_is_answered_with_the_nearest_known_one() {
    for (typed, meant) in [
        ("HOTBED_DATADIR", "HOTBED_DATA_DIR"),
        ("HOTBED_VMM", "HOTBED_RUNNER_VMM"),
        ("HOTBED_LISTEN", "HOTBED_EDGE_LISTEN"),
        ("HOTBED_CONFIG_FILE", "HOTBED_CONFIG"),
        ("HOTBED_GUEST_MEMORY", "HOTBED_GUEST_MEMORY_MIB"),
    ] {
        assert_eq!(variable_error(typed, "1"), format!("{typed}: unknown variable; did you mean {meant}?"));
    }
}

#[test]
fn a_wrong_value_is_named_with_its_source_and_what_would_do() {
    let flag = |key, value: &str| load("", &[], &[Flag { name: "--flag", key, value: value.into() }]).unwrap_err();
    for (error, origin, advice) in [
        (file_error("[guest]\r\n\r\nvcpus = -1"), "FILE, line 3: wrong value for guest.vcpus", "a whole number"),
        (file_error("[guest]\nmemory_mib = '1G'"), "FILE, line 2: wrong value for guest.memory_mib", "a whole number"),
        (file_error("[runner]\nvmm = 'xen'"), "FILE, line 2: wrong value for runner.vmm", "`firecracker`"),
        (file_error("[guest]\nvcpus = 0"), "FILE, line 2: guest.vcpus", "32"),
        (variable_error("HOTBED_POOL_MANAGER_MAX_TIMEOUT_S", "0"), "HOTBED_POOL_MANAGER_MAX_TIMEOUT_S: ", "at least 1"),
        (file_error("log = 'loud'"), "FILE, line 1: wrong value for log", "warn, info"),
        (file_error("data_dir = '~/x'"), "FILE, line 1: wrong value for data_dir", "whole path"),
        (file_error("cluster_token = ''"), "FILE, line 1: wrong value for cluster_token", "one or more"),
        (file_error(b"\ndata_dir = '/caf\xe9'"), "FILE, line 2: the value of data_dir", "UTF-8"),
        (file_error("log = 'info'\nlog = 'warn'"), "FILE, line 2: not valid TOML", "duplicate"),
        (variable_error("HOTBED_GUEST_VCPUS", "two"), "HOTBED_GUEST_VCPUS: wrong value", "\"two\""),
        (variable_error("HOTBED_GUEST_PACKAGES", "[jq]"), "HOTBED_GUEST_PACKAGES: wrong value", "a list"),
        (flag("edge.listen", "8080"), "--flag: wrong value for edge.listen", "127.0.0.1:8080"),
        (flag("data_dir", ""), "--flag: wrong value for data_dir", "empty"),
    ] {
        assert!(error.starts_with(origin) && error.contains(advice), "{error}");
    }
}

#[test]
fn a_wrong_value_is_refused_even_when_it_is_overridden() {
    assert!(load("[guest]\nvcpus = 'x'", &[("HOTBED_GUEST_VCPUS", "1")], &[]).unwrap_err().contains("line 2"));
}

#[test]
fn a_file_from_another_editor_loads_as_the_clean_one_does() {
    let clean = "# café\nlog = \"warn\"\n[runner]\nvmm = \"qemu\"\n";
    let utf16 = |order: fn(u16) -> [u8; 2]| format!("\u{feff}{clean}").encode_utf16().flat_map(order).collect();
    let expected = load(clean, &[], &[]).unwrap();
    assert_eq!(expected["runner"]["vmm"], "qemu");
    for bytes in [
        format!("\u{feff}{}", clean.replace('\n', "\r\n")).into_bytes(),
        clean.replace('\n', "\r").into_bytes(),
        clean.replace('\n', " \t\n  ").replace("qemu", " qemu ").into_bytes(),
        clean.replace(' ', "\u{a0}").into_bytes(),
        clean.chars().map(|c| c as u8).collect(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ] {
        assert_eq!(load(&bytes, &[], &[]).as_ref(), Ok(&expected), "{}", bytes.escape_ascii());
    }
}

#[test]
fn a_relative_data_dir_is_made_absolute() {
    let expected = std::env::current_dir().unwrap().join("state");
    assert_eq!(load("data_dir = './state'", &[], &[]).unwrap()["data_dir"], expected.to_str().unwrap());
}
