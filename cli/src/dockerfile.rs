//! A Dockerfile as the steps of a build, with the meaning that Docker gives it.

mod copy;
mod scope;
mod statements;
#[cfg(test)]
mod tests;
mod text;
mod value;
mod words;

use std::collections::BTreeMap;

use anyhow::{Context as _, bail, ensure};
use hotbed_protocol::{api::BuildStep, image::Reference};
use parse_dockerfile::{Command, FromInstruction, Instruction, RunInstruction};

pub(crate) use self::text::read_text;
use self::{
    scope::{PLATFORM, Scope},
    statements::Statement,
};
use crate::context::{Context, Upload};

/// These describe a container, and change no file.
const PASSED_OVER: [&str; 7] = ["EXPOSE", "HEALTHCHECK", "LABEL", "MAINTAINER", "ONBUILD", "STOPSIGNAL", "VOLUME"];
/// In front of a name, makes it that of a template, as in the settings.
const TEMPLATE_PREFIX: &str = "template:";

/// What to build.
#[derive(Debug)]
pub(crate) struct Recipe {
    pub(crate) from: Origin,
    pub(crate) steps: Vec<Step>,
    /// What the user should know before it starts.
    pub(crate) notes: Vec<String>,
    pub(crate) main: Main,
}

/// The last `ENTRYPOINT` and `CMD`, as words. They are read only for a function.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Main {
    pub(crate) entrypoint: Option<Vec<String>>,
    pub(crate) args: Option<Vec<String>>,
}

/// What a Dockerfile is to become.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Goal {
    Template,
    Function,
}

#[derive(Debug)]
pub(crate) enum Origin {
    Image(String),
    Template(String),
    Archive(Upload),
}

#[derive(Debug)]
pub(crate) struct Step {
    /// Of the Dockerfile.
    pub(crate) line: usize,
    /// It lacks the hash of its files.
    pub(crate) step: BuildStep,
    pub(crate) files: Option<Upload>,
}

struct Reader<'a> {
    context: &'a Context,
    scope: Scope<'a>,
    shell: Vec<String>,
    from: Option<Origin>,
    steps: Vec<Step>,
    notes: Vec<String>,
    /// Unset for a template.
    main: Option<Main>,
}

/// `args` are the values of `--build-arg`. Files are listed, and not yet read.
pub(crate) fn read(
    text: &str,
    context: &Context,
    args: &BTreeMap<String, String>,
    goal: Goal,
) -> anyhow::Result<Recipe> {
    let escape = statements::escape(text)?;
    let statements = statements::statements(text, escape)?;
    // The first stage of several often uses more that is refused, which would hide the main cause.
    if let Some(second) = statements.iter().filter(|statement| statement.keyword == "FROM").nth(1) {
        bail!(
            "line {}: multi-stage builds are not supported; build it with Docker, and use `hotbed pull`",
            second.line
        );
    }
    let (scope, shell) = (Scope::new(escape, args), vec!["/bin/sh".into(), "-c".into()]);
    let main = (goal == Goal::Function).then(Main::default);
    let mut reader = Reader { context, scope, shell, from: None, steps: Vec::new(), notes: Vec::new(), main };
    for statement in &statements {
        reader.take(statement).with_context(|| format!("line {}", statement.line))?;
    }
    let Reader { scope, from, steps, mut notes, main, .. } = reader;
    notes.extend(scope.unused().map(|name| format!("no ARG takes --build-arg {name}")));
    Ok(Recipe { from: from.context("there is no FROM")?, steps, notes, main: main.unwrap_or_default() })
}

impl Reader<'_> {
    fn take(&mut self, statement: &Statement) -> anyhow::Result<()> {
        let Statement { line, keyword, arguments, .. } = statement;
        let is_unused = self.main.is_none() && matches!(&**keyword, "CMD" | "ENTRYPOINT");
        if self.from.is_some() && (PASSED_OVER.contains(&&**keyword) || is_unused) {
            let hint = if PASSED_OVER.contains(&&**keyword) { "" } else { "; --start-cmd leaves a command running" };
            self.notes.push(format!("line {line}: {keyword} is passed over{hint}"));
            return Ok(());
        }
        let (instruction, words) = (statement.parse()?, self.scope.expander());
        let copy = |flags, sources, destination| copy::Instruction { statement, flags, sources, destination };
        match &instruction {
            Instruction::Arg(_) => self.scope.arg(arguments)?,
            Instruction::From(from) => {
                self.from = Some(self.origin(from)?);
                self.scope.enter_stage();
                // Where the image names no folder, Docker starts in `/`, and the node would start in the user's home.
                self.push(*line, "WORKDIR", vec![".".into()], None);
            }
            _ if self.from.is_none() => bail!("expected FROM before {keyword}"),
            Instruction::Run(run) => self.push(*line, "RUN", vec![self.command(run, statement)?], None),
            Instruction::Copy(it) => self.copy(&copy(&it.options, &it.src, &it.dest.value))?,
            Instruction::Add(it) => self.copy(&copy(&it.options, &it.src, &it.dest.value))?,
            Instruction::Env(_) => {
                let pairs = self.scope.env(arguments)?;
                self.push(*line, "ENV", pairs, None);
            }
            Instruction::Workdir(_) | Instruction::User(_) => {
                let value = words.value(arguments)?.for_step()?;
                ensure!(!value.is_empty(), "{keyword} is empty");
                self.push(*line, keyword, vec![value], None);
            }
            Instruction::Cmd(it) => self.main.get_or_insert_default().args = Some(self.words(&it.arguments, arguments)),
            Instruction::Entrypoint(it) => {
                self.main.get_or_insert_default().entrypoint = Some(self.words(&it.arguments, arguments));
            }
            Instruction::Shell(shell) => self.shell = shell.arguments.iter().map(|it| it.value.to_string()).collect(),
            _ => bail!("{keyword} is not supported"),
        }
        Ok(())
    }

    fn words(&self, command: &Command<'_>, text: &str) -> Vec<String> {
        match command {
            Command::Exec(words) => words.value.iter().map(|word| word.value.to_string()).collect(),
            _ => self.shell.iter().cloned().chain([text.into()]).collect(),
        }
    }

    fn push(&mut self, line: usize, kind: &str, args: Vec<String>, files: Option<Upload>) {
        self.steps.push(Step { line, step: BuildStep { kind: kind.into(), args, ..BuildStep::default() }, files });
    }

    fn origin(&self, from: &FromInstruction<'_>) -> anyhow::Result<Origin> {
        let words = self.scope.expander();
        for flag in &from.options {
            ensure!(flag.name.value == "platform", "FROM --{} is not supported", flag.name.value);
            let platform = words.text(flag.value.as_ref().map_or("", |value| &value.value))?;
            let arch = platform.strip_prefix("linux/").unwrap_or(&platform).split('/').next();
            let is_ours = matches!(arch, Some("" | "linux" | "amd64" | "x86_64" | "x86-64"));
            ensure!(is_ours, "--platform={platform} is not supported; sandboxes are {PLATFORM}");
        }
        let image = words.text(&from.image.value)?;
        ensure!(image != "scratch", "FROM scratch is not supported; build it with Docker, and use `hotbed pull`");
        match image.strip_prefix(TEMPLATE_PREFIX) {
            Some(template) => Ok(Origin::Template(template.into())),
            None => Ok(image.parse::<Reference>().map(|_| Origin::Image(image))?),
        }
    }

    /// The node gives a command to bash, whose `echo` differs from that of Docker's shell. So the shell is named.
    fn command(&self, run: &RunInstruction<'_>, statement: &Statement) -> anyhow::Result<String> {
        for flag in &run.options {
            let is_usual = flag.value.as_ref().is_some_and(|value| matches!(&*value.value, "default" | "sandbox"));
            ensure!(is_usual && flag.name.value != "mount", "RUN --{} is not supported", flag.name.value);
        }
        let Statement { arguments, documents, .. } = statement;
        ensure!(!arguments.is_empty(), "RUN has no command");
        let in_shell = |script: &str| shlex::try_join(self.shell.iter().map(String::as_str).chain([script]));
        let is_one_document = arguments.starts_with("<<") && words::split(arguments, '\\').len() == 1;
        let command = match (&run.arguments, documents.as_slice()) {
            // Without `exec`, a builtin of bash could stand in for the program.
            (Command::Exec(words), _) => format!("exec {}", shlex::try_join(words.value.iter().map(|it| &*it.value))?),
            (_, [script]) if is_one_document && script.body.starts_with("#!") => format!(
                r#"(f=$(mktemp) && trap 'rm -f "$f"' EXIT && printf %s {} >"$f" && chmod +x "$f" && "$f")"#,
                shlex::try_quote(&script.body)?
            ),
            (_, [script]) if is_one_document => in_shell(&script.body)?,
            _ => {
                let bodies = documents.iter().map(|document| format!("\n{}{}", document.body, document.name));
                in_shell(&(arguments.clone() + &bodies.collect::<String>()))?
            }
        };
        Ok(self.scope.exports()? + &command)
    }

    fn copy(&mut self, instruction: &copy::Instruction<'_>) -> anyhow::Result<()> {
        let (line, steps) = (instruction.statement.line, instruction.steps(self.context, self.scope.expander())?);
        if steps.is_empty() {
            self.notes.push(format!("line {line}: no file matches, so nothing is copied"));
        }
        for (args, files) in steps {
            self.push(line, "COPY", args, Some(files));
        }
        Ok(())
    }
}
