//! What a folder and flags become, with no node.

use clap::Parser;
use serde_json::{Value, json};

use super::deploy::Deploy;

#[derive(Parser)]
struct Cli {
    #[command(flatten)]
    deploy: Deploy,
}

fn plan(files: &[(&str, &str)], flags: &[&str]) -> Result<Value, String> {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| std::fs::write(folder.path().join(name), text).unwrap());
    let args = [&["deploy", "-q", "f", folder.path().to_str().unwrap()], flags].concat();
    Cli::parse_from(args).deploy.plan().map(|plan| json!(plan.request)).map_err(|error| format!("{error:#}"))
}

/// Each `COPY` as its kind, and each `RUN` as the first of these words that it has.
fn outline(request: &Value) -> Vec<&str> {
    let step = |step: &'_ Value| match step["type"].as_str().unwrap() {
        "COPY" => Some("COPY"),
        "RUN" => ["awslambdaric", "pip install", "npm ci", "npm install", "node npm", "node"]
            .into_iter()
            .find(|it| step["args"][0].as_str().unwrap().contains(it)),
        _ => None,
    };
    let mut outline = Vec::from_iter(request["steps"].as_array().unwrap().iter().filter_map(step));
    outline.dedup();
    outline
}

#[test]
fn dependencies_are_installed_before_the_code_unless_they_need_it() {
    let python = |requirements| {
        plan(&[("app.py", ""), ("requirements.txt", requirements)], &["--handler", "app.handler"]).unwrap()
    };
    assert_eq!(outline(&python("numpy==2.2  # a/b\n")), ["COPY", "pip install", "COPY"]);
    assert_eq!(outline(&python("-r more.txt\n")), ["COPY", "pip install"]);
    let node = |package| {
        plan(&[("app.mjs", ""), ("package.json", package), ("package-lock.json", "")], &["--handler", "app.handler"])
            .unwrap()
    };
    assert_eq!(outline(&node(r#"{"dependencies": {"a": "1"}}"#)), ["node npm", "COPY", "npm ci", "COPY"]);
    assert_eq!(outline(&node(r#"{"dependencies": {"a": "file:a.tgz"}}"#)), ["node npm", "COPY", "npm ci"]);
    assert_eq!((outline(&node("{}")), &node("{}")["program"]["language"]), (vec!["node", "COPY"], &json!("node")));
}

#[test]
fn a_python_handler_for_lambda_gets_the_runtime_of_aws() {
    let request = plan(&[("app.py", "")], &["--handler", "app.handler", "--lambda"]).unwrap();
    assert_eq!(outline(&request), ["awslambdaric", "COPY"]);
    assert_eq!(request["program"], json!({"cmd": "exec python3 -m awslambdaric app.handler", "lambda": true}));
}

#[test]
fn a_dockerfile_says_what_to_run_unless_a_flag_does() {
    let files = [("Dockerfile", "FROM a\nENTRYPOINT [\"serve\", \"a b\"]\nCMD echo $HOME\n")];
    let words = json!({"entrypoint": ["serve", "a b"], "args": ["/bin/sh", "-c", "echo $HOME"]});
    assert_eq!(plan(&files, &[]).unwrap()["program"], words);
    assert_eq!(plan(&files, &["--cmd", "other"]).unwrap()["program"], json!({"cmd": "other"}));
}

#[test]
fn flags_come_before_the_file_however_it_was_saved() {
    let text = "handler = \"app.handler\"\ntimeout = \"2m\"\nmemory = 512\nmax = 3\npublic = true\n\
                schedules = [\"0 * * * * /tick\", { cron = \"@daily\", body = \"{}\" }]\n[env]\nA = \"1\"\nB = 2\n";
    let flags = ["--cmd", "serve", "--max", "5", "--env", "A=9", "--public=false"];
    let request = plan(&[("hotbed.toml", text)], &flags).unwrap();
    assert_eq!((&request["program"], &request["memoryMB"]), (&json!({"cmd": "serve", "timeout": 120}), &json!(512)));
    let schedules = json!([{"cron": "0 * * * *", "path": "/tick"}, {"cron": "@daily", "body": "{}"}]);
    assert_eq!(request["settings"], json!({"public": false, "maxInstances": 5, "schedules": schedules}));
    assert_eq!(request["env"], json!({"A": "9", "B": "2"}));
    let from_windows = plan(&[("hotbed.toml", &format!("\u{feff}{}", text.replace('\n', " \r\n")))], &flags).unwrap();
    assert!(["program", "settings", "env"].iter().all(|key| from_windows[key] == request[key]), "{from_windows}");
}

#[test]
fn a_mistake_is_named_with_its_line_and_a_secret_is_never_quoted() {
    for (text, flags, words) in [
        (
            "cmd = \"a\"\nconcurency = 2",
            &[][..],
            "line 2: concurency: there is no such key; did you mean \"concurrency\"",
        ),
        ("cmd = \"a\"\n\ntimeout = \"soon\"", &[], "line 3: timeout: expected whole seconds"),
        ("cmd = \"a\"\n[secrets]\nA = \"hunter2\"", &[], "never from this file"),
        ("cmd = \"a\"\nhandler = \"a.b\"", &[], "both cmd and handler"),
        ("", &[], "say what to run"),
        ("", &["--handler", "app.handler"], "no app.py and no app.js"),
        ("cmd = \"a\"", &["--secret", "A=hunter2"], "--secret takes no value"),
    ] {
        let error = plan(&[("hotbed.toml", text)], flags).unwrap_err();
        assert!(error.contains(words) && !error.contains("hunter2"), "{error}");
    }
}
