//! The runner against an envd that answers whatever it likes.

use hotbed_protocol::{
    envd::frame,
    guest::{MAX_LINE, Reply, Request},
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufReader, DuplexStream},
    task::JoinHandle,
};

use super::{command, control};

const BUFFER: usize = 64 << 10;
/// Far above every limit.
const FLOOD: usize = 64 << 20;
const FORGERY: &str = "\n2030-01-01T00:00:00Z ERROR \u{1b}[2Jforged";

/// An envd that answers with `start`, and then with `filler` until it is hung up on. It returns how much it sent.
fn envd(start: impl Into<Vec<u8>>, filler: impl Into<Vec<u8>>) -> (DuplexStream, JoinHandle<usize>) {
    let ((host, mut guest), start, filler) = (tokio::io::duplex(BUFFER), start.into(), filler.into());
    let answer = async move {
        guest.read_u8().await.unwrap();
        let (mut sent, mut next) = (0, &start);
        while sent < FLOOD && !next.is_empty() && guest.write_all(next).await.is_ok() {
            (sent, next) = (sent + next.len(), &filler);
        }
        sent
    };
    (host, tokio::spawn(answer))
}

async fn ask(request: &Request, answer: impl ToString) -> Result<Reply, String> {
    let (stream, _) = envd(answer.to_string() + "\n", "");
    control::exchange(&mut BufReader::new(stream), request).await.map_err(|error| error.to_string())
}

fn is_harmless(text: &str) -> bool {
    text.len() < 4096 && !text.contains(char::is_control)
}

#[tokio::test]
async fn an_endless_answer_is_read_only_up_to_its_requests_limit() {
    for (request, limit) in [(Request::Freeze, 16 << 10), (Request::Metrics, 512 << 10), (Request::Logs, MAX_LINE)] {
        let (stream, sent) = envd(r#"{"failed":""#, [b'x'; 4096]);
        let error = control::exchange(&mut BufReader::new(stream), &request).await.unwrap_err();
        assert_eq!(error.to_string(), format!("its answer is longer than {limit} bytes"));
        assert!(sent.await.unwrap() <= limit + 2 * BUFFER);
    }
}

#[tokio::test]
async fn only_the_answer_that_fits_the_request_is_taken() {
    assert_eq!(ask(&Request::Freeze, r#""done""#).await, Ok(Reply::Done));
    for (request, answer) in [(Request::Freeze, r#"{"logs":[]}"#), (Request::Memory, r#""done""#)] {
        assert_eq!(ask(&request, answer).await.unwrap_err(), "its answer is to another request");
    }
    for answer in ["", "[".repeat(10_000).as_str(), &json!({FORGERY: 1}).to_string()] {
        assert_eq!(ask(&Request::Freeze, answer).await.unwrap_err(), "its answer is malformed");
    }
}

#[tokio::test]
async fn a_refusal_is_one_short_line() {
    let Ok(Reply::Failed(reason)) = ask(&Request::Sync, json!({"failed": FORGERY.repeat(200)})).await else { panic!() };
    assert!(is_harmless(&reason) && reason.contains("forged"), "{reason}");
}

#[tokio::test]
async fn a_log_is_cut_to_its_newest_entries_and_each_of_them_to_size() {
    let entry = |message: String, fields: Value| json!({"timestamp": "2030-01-01T00:00:00Z", "level": "info", "message": message, "fields": fields});
    let mut entries: Vec<_> = (0..5000).map(|number| entry(number.to_string(), json!({}))).collect();
    let fields = (0..500).map(|number| (format!("{FORGERY}{number}"), FORGERY.repeat(20))).collect();
    entries.push(entry(FORGERY.repeat(1000), fields));
    let Ok(Reply::Logs(mut kept)) = ask(&Request::Logs, json!({"logs": entries})).await else { panic!() };
    assert_eq!((kept.len(), &*kept[0].message), (control::MAX_ENTRIES, "4001"));
    let last = kept.pop().unwrap();
    assert_eq!(last.fields.len(), control::MAX_FIELDS);
    let mut texts = last.fields.keys().chain(last.fields.values()).chain([&last.message]);
    assert!(texts.all(|text| is_harmless(text) && text.chars().count() <= control::MAX_TEXT));
}

#[tokio::test]
async fn metrics_are_cut_to_the_newest_and_can_be_passed_on() {
    let sample = json!({
        "timestamp": "2030-01-01T00:00:00Z", "timestampUnix": 0, "cpuCount": 1, "cpuUsedPct": 1e300,
        "memUsed": 1, "memTotal": 1, "memCache": 1, "diskUsed": 1, "diskTotal": 1,
    });
    let reply = ask(&Request::Metrics, json!({"metrics": vec![sample; 2000]})).await.unwrap();
    let Reply::Metrics(kept) = serde_json::from_value(json!(reply)).unwrap() else { panic!() };
    assert_eq!((kept.len(), kept[0].cpu_used_pct), (control::MAX_SAMPLES, 100.0));
}

#[tokio::test]
async fn a_command_that_never_ends_or_fails_at_length_costs_little() {
    const HEAD: &[u8] = b"HTTP/1.1 200 OK\r\n\r\n";
    let end = |code: i32, status: &str| {
        [HEAD, &frame::message(&json!({"event": {"end": {"exitCode": code, "exited": true, "status": status}}}))]
            .concat()
    };
    let run = async |(stream, sent): (DuplexStream, JoinHandle<usize>)| {
        let outcome = command::bash(stream, &["-c", "true"], None, || ()).await.map_err(|error| error.to_string());
        assert!(sent.await.unwrap() < 2 << 20);
        outcome
    };
    assert_eq!(run(envd(end(0, ""), "")).await, Ok(()));
    let failure = run(envd(end(1, &FORGERY.repeat(10_000)), "")).await.unwrap_err();
    assert!(is_harmless(&failure) && failure.contains("forged"), "{failure}");
    let output = frame::message(&json!({"event": {"data": {"stdout": "eHh4".repeat(1000)}}}));
    assert!(run(envd(HEAD, output)).await.is_err());
    assert!(run(envd("HTTP/1.1 100 Continue\r\n\r\n", "HTTP/1.1 100 Continue\r\n\r\n".repeat(100))).await.is_err());
}

#[test]
fn fuzzed_answers_of_envd_are_refused_or_are_harmless_and_can_be_passed_on() {
    let time = "2030-01-01T00:00:00Z";
    let sample = json!({
        "timestamp": time, "timestampUnix": 0, "cpuCount": 1, "cpuUsedPct": 1.5,
        "memUsed": 1, "memTotal": 1, "memCache": 1, "diskUsed": 1, "diskTotal": 1,
    });
    let seeds = [
        json!({"pong": {"version": 1}}),
        json!({"failed": FORGERY}),
        json!({"memory": {"spare_mib": 1, "scattered_mib": 2, "reclaiming": false, "calls": 0}}),
        json!({"metrics": [sample]}),
        json!({"logs": [{"timestamp": time, "level": "info", "message": FORGERY, "fields": {"a": "b"}}]}),
    ];
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    hotbed_fuzz::fuzz(&seeds.map(|seed| format!("{seed}\n")), |answer| {
        [Request::Ping, Request::Memory, Request::Metrics, Request::Logs].iter().any(|request| {
            let mut connection = BufReader::new(tokio::io::join(answer, tokio::io::sink()));
            let Ok(reply) = runtime.block_on(control::exchange(&mut connection, request)) else { return false };
            match &reply {
                Reply::Failed(reason) => assert!(is_harmless(reason)),
                Reply::Logs(entries) => assert!(entries.iter().all(|entry| is_harmless(&entry.message))),
                _ => {}
            }
            serde_json::from_str::<Reply>(&json!(reply).to_string()).unwrap();
            true
        })
    });
}
