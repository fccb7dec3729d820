mod files;

use std::{fs, io, process};

use super::*;
use crate::context::Ignore;

fn read_with(text: &str, args: &[(&str, &str)]) -> anyhow::Result<Recipe> {
    let folder = tempfile::tempdir().unwrap();
    let args = args.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    read(text, &Context::open(folder.path(), Ignore::default())?, &args, Goal::Template)
}

/// The arguments of the last step of a Dockerfile that has these lines after its `FROM`.
fn last(lines: &str) -> Vec<String> {
    read_with(&format!("FROM a\n{lines}"), &[]).unwrap().steps.pop().unwrap().step.args
}

fn refusal(text: &str) -> String {
    format!("{:#}", read_with(text, &[]).unwrap_err())
}

/// What the `RUN` steps print, when a shell runs them as the node would in an image that sets `IMAGE`.
fn printed(text: &str, args: &[(&str, &str)]) -> String {
    let steps = read_with(text, args).unwrap().steps.into_iter().filter(|it| it.step.kind == "RUN");
    let run = |Step { step, .. }| {
        let mut shell = process::Command::new("/bin/bash");
        let done = shell.args(["-c", &step.args[0]]).env_clear().env("IMAGE", "i *").output().unwrap();
        assert!(done.status.success(), "{step:?} {done:?}");
        String::from_utf8(done.stdout).unwrap()
    };
    steps.map(run).collect()
}

#[test]
fn instructions_become_steps_that_know_their_lines() {
    let text = "# syntax=x\nfrom a:1 AS b\n\n  workdir /a b\nEXPOSE 80\nUSER \\\n 1:2\nENTRYPOINT []\nCMD x";
    let recipe = read_with(text, &[("SPARE", "")]).unwrap();
    let steps: Vec<_> = recipe.steps.iter().map(|it| (it.line, &*it.step.kind, &*it.step.args[0])).collect();
    assert_eq!(steps, [(2, "WORKDIR", "."), (4, "WORKDIR", "/a b"), (6, "USER", "1:2")]);
    let notes = [
        "line 5: EXPOSE is passed over",
        "line 8: ENTRYPOINT is passed over; --start-cmd leaves a command running",
        "line 9: CMD is passed over; --start-cmd leaves a command running",
        "no ARG takes --build-arg SPARE",
    ];
    assert_eq!(recipe.notes, notes);
}

#[test]
fn from_takes_the_args_before_it() {
    let text = "ARG BASE=app V\nFROM --platform=$BUILDPLATFORM ${BASE}:${V:-1}-$TARGETARCH$NONE";
    let origin = |args| format!("{:?}", read_with(text, args).unwrap().from);
    assert_eq!(origin(&[]), r#"Image("app:1-amd64")"#);
    assert_eq!(origin(&[("BASE", "template:mine"), ("V", "2")]), r#"Template("mine:2-amd64")"#);
}

#[test]
fn run_has_a_shell_form_and_an_exec_form() {
    let text = r#"FROM a
RUN echo 'a  b' "$0" \
  # a comment, then an empty line

  c\
d # not a comment of the Dockerfile
RUN ["/bin/echo", "$HOME", "it's <<EOF"]
RUN [ -d / ] && echo $(( 1 << 3 )) "<<EOF"
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
RUN --network=default false | true || cat <<<"$0"
"#;
    assert_eq!(printed(text, &[]), "a  b /bin/sh cd\n$HOME it's <<EOF\n8 <<EOF\n/bin/bash\n");
    assert_eq!(printed("# escape=`\nFROM a\nRUN printf %s `\n 'c:\\'\\\\\nRUN echo", &[]), "c:\\\\\n");
}

#[test]
fn run_takes_here_documents_anywhere() {
    let text = "FROM a
RUN <<EOF
echo one \\
  two
# FROM b
EOF
RUN cat <<-A && cat << 'B' | tr a-z A-Z
\t\t$IMAGE

\tA
# $image
B
RUN <<END
#!/bin/cat
it's
END\x20
RUN echo last";
    assert_eq!(printed(text, &[]), "one two\ni *\n\n# $IMAGE\n#!/bin/cat\nit's\nlast\n");
}

#[test]
fn run_sees_the_args_that_are_declared_and_no_step_keeps_them() {
    let text = r#"ARG OUTER=o HIDDEN=h
FROM a
RUN echo "${A-unset}"
ARG A=default B="$A ${IMAGE}/${NONE:-'n n'}" OUTER EMPTY= NOTHING odd-name=1 TARGETARCH
RUN echo "$A|$B|$OUTER|${HIDDEN-unset}|${EMPTY-unset}|${NOTHING-unset}|$https_proxy|$TARGETARCH"
ENV OUTER=env
RUN ["/bin/sh", "-c", "echo ${OUTER-from the node}"]"#;
    let given = [("A", "'$(id)\""), ("https_proxy", "p")];
    assert_eq!(printed(text, &given), "unset\n'$(id)\"|'$(id)\" i */n n|o|unset||unset|p|amd64\nfrom the node\n");
    let steps = read_with(text, &given).unwrap().steps;
    assert_eq!(steps.iter().filter(|it| it.step.kind == "ENV").count(), 1);
}

#[test]
fn env_has_two_forms_and_quotes() {
    for (lines, expected) in [
        (r#"ENV A=1 B="x y" C='$z' D=a\ b E="#, &["A", "1", "B", "x y", "C", r"\$z", "D", "a b", "E", ""][..]),
        ("ENV A  one \"two\"  B=3", &["A", "one two  B=3"]),
        (r#"ENV A="\"\n\$x'" B=a=b $=$"#, &["A", r#""\n\$x'"#, "B", "a=b", "$", r"\$"]),
        ("ENV A=1 \\\n  # why\n  A=2", &["A", "2"]),
        ("ENV A=old\nENV A=new B=$A", &["A", "new", "B", "old"]),
        ("ARG A='$x'\nENV B=$A$1", &["B", r"\$x"]),
    ] {
        assert_eq!(last(lines), expected, "{lines}");
    }
}

#[test]
fn the_variables_of_the_image_are_left_for_the_node() {
    for (lines, expected) in [
        ("ARG V=1\nENV PATH=/$V:$PATH", &["PATH", "/1:${PATH}"][..]),
        ("ARG V=1\nENV A=${X:-$V}${X:+$Y}", &["A", "${X:-1}${X:+${Y}}"]),
        ("ENV PATH=/x OLD=$PATH", &["OLD", "${PATH}", "PATH", "/x"]),
        ("ARG A=arg\nENV A=$X\nWORKDIR $A", &["${A}"]),
        (r"ENV A=\\$X", &["A", r"${PATH+\}${X}"]),
    ] {
        assert_eq!(last(lines), expected, "{lines}");
    }
}

#[test]
fn a_known_value_can_be_cut_and_changed() {
    for (word, expected) in [
        ("${V#*.} ${V##*.} ${V%.*} ${V%%.*} ${V#x}", "13.1 1 3.13 3 3.13.1"),
        ("${V/./} ${V//./_} ${V/1*/x}", "313.1 3_13_1 3.x"),
        ("${E:-a} ${E-b} ${E:+c} ${E+d} ${V:?}", "a   d 3.13.1"),
    ] {
        assert_eq!(last(&format!("ARG V=3.13.1 E=\nENV A=\"{word}\""))[1], expected);
    }
}

#[test]
fn what_cannot_be_built_is_refused_by_name_and_line() {
    let doubling = format!("ENV A=x{}", "\nENV A=$A$A".repeat(20));
    for (lines, expected) in [
        ("RUN --mount=type=cache,target=/x y\nFROM b", "line 3: multi-stage builds are not supported"),
        ("COPY --from=b /x /y", "line 2: COPY --from is not supported"),
        ("COPY --parents x /y", "line 2: COPY --parents is not supported"),
        ("COPY --chmod=u+x x /y", "line 2: --chmod=u+x is not an octal mode"),
        ("RUN a \\\n b\nRUN --mount=type=secret,id=a x", "line 4: RUN --mount is not supported"),
        ("RUN --network=none x", "line 2: RUN --network is not supported"),
        ("ADD https://example.com/x /y", "line 2: ADD of a URL is not supported"),
        ("ADD git@example.com:x.git /y", "line 2: ADD of a URL is not supported"),
        ("RUN cat <<EOF\nx\n EOF", "line 2: no line ends the here-document EOF"),
        ("RUN a &&\n  echo b", r#"line 3: "ECHO" is not an instruction"#),
        ("RUN", "line 2: RUN has no command"),
        ("COPY x", "line 2: COPY instruction requires at least two arguments"),
        ("SHELL bash", "line 2: expected JSON array"),
        ("ENV A", "line 2: ENV A has no value"),
        ("ENV A=1 B", r#"line 2: expected NAME=VALUE, not "B""#),
        ("ENV A=\"x", "line 2: a closing \" is missing"),
        ("ENV A=${B", "line 2: expected } or an operator"),
        ("ARG V\nUSER ${V:?give it}", "line 3: V: give it"),
        ("ENV A=$B B=$A", "line 2: variables of the image cannot swap"),
        ("ARG OLD=$PATH\nENV PATH=/x", "line 3: ARG OLD holds the image's $PATH"),
        ("COPY $HOME /x", "line 2: $HOME can come only from the image"),
        (&doubling, "line 20: a value grows to more than 128 KiB"),
        (&format!("USER {}", "${A:-".repeat(999)), "line 2: variables are nested"),
    ] {
        let message = refusal(&format!("FROM a\n{lines}"));
        assert!(message.starts_with(expected), "{message}");
    }
    for (text, expected) in [
        ("# nothing", "there is no FROM"),
        ("RUN x\nFROM a", "line 1: expected FROM before RUN"),
        ("FROM --platform=linux/arm64 a", "line 1: --platform=linux/arm64 is not supported"),
        ("FROM scratch", "line 1: FROM scratch is not supported"),
        ("FROM a:$V", r#"line 1: "a:" is not the name of an image"#),
    ] {
        assert!(refusal(text).starts_with(expected), "{}", refusal(text));
    }
}

#[test]
fn a_file_from_windows_reads_as_a_clean_one() {
    let clean = "# escape=\\\nFROM a\nRUN é \\\n 🦀\nCOPY <<EOF /x\ny\nEOF\n";
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let utf16 = |unit: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(unit).collect::<Vec<_>>();
    for bytes in [windows.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        assert_eq!(read_text(bytes.as_slice()).unwrap(), clean);
    }
    let problem = |bytes: &[u8]| read_text(bytes).unwrap_err().to_string();
    assert!(problem(b"# caf\xe9\nRUN caf\xe9").starts_with("line 2 is not UTF-8"));
    assert!(problem(&utf16(u16::to_le_bytes)[..9]).starts_with("it starts as UTF-16"));
    assert!(problem(b"F\0R\0").starts_with("it holds NUL"));
    assert_eq!(read_text(io::repeat(b'#')).unwrap_err().to_string(), "it is larger than 1 MiB");
}
