//! What each kind of step does.

use std::collections::BTreeMap;

use hotbed_images::oci;
use hotbed_protocol::{
    builder::{Context, Order},
    node::{Action, CopyFiles, Step},
};

use super::{Job, expand::expand, origin::Draft, workshop::Workshop};
use crate::Error;

/// The most bytes of all variables together. Linux allows a command 2 MiB, and the sandbox adds its own.
const MAX_ENV: usize = 1 << 20;

pub(super) async fn take(
    job: &Job,
    workshop: &mut Workshop<'_>,
    draft: &mut Draft,
    number: usize,
    step: &Step,
) -> Result<(), Error> {
    if step.force {
        workshop.force();
    }
    let (context, title) =
        (&mut draft.context, format!("[{number}/{}] {}", job.order.steps.len(), title(&step.action)));
    let order = match &step.action {
        Action::Env(pairs) => {
            for (name, value) in pairs {
                let value = expand(value, &context.env, MAX_ENV)?;
                if job.order.keep_env {
                    draft.env.insert(name.clone(), value.clone());
                }
                context.env.insert(name.clone(), value);
                check_env(&context.env)?;
            }
            job.log.info(&title).await;
            return Ok(());
        }
        Action::Run { command, user } => {
            let user = user.clone().unwrap_or_else(|| context.user.clone());
            Order::Run { command: command.clone(), context: Context { user, ..context.clone() } }
        }
        Action::Copy(files) => {
            let files = CopyFiles { destination: expand(&files.destination, &context.env, MAX_ENV)?, ..files.clone() };
            Order::Copy { files, context: without_env(context) }
        }
        Action::Workdir(path) => {
            let path = expand(path, &context.env, MAX_ENV)?;
            context.workdir = Some(resolve(context.workdir.as_deref().unwrap_or("/"), &path));
            Order::MakeWorkdir { context: without_env(context) }
        }
        Action::User(user) => {
            context.user = expand(user, &context.env, MAX_ENV)?;
            // Dockerfiles come with this step in front, and it needs no builder.
            if context.user == "root" {
                job.log.info(&title).await;
                return Ok(());
            }
            Order::AddUser { user: context.user.clone() }
        }
    };
    if matches!(&order, Order::MakeWorkdir { context } if context.workdir.as_deref() == Some("/")) {
        job.log.info(&title).await;
        return Ok(());
    }

    let Some(stage) = workshop.enter(&order).await? else {
        job.log.info(&format!("CACHED {title}")).await;
        return Ok(());
    };
    job.log.info(&title).await;
    let space = match &order {
        Order::Copy { files, .. } => {
            let upload = job.upload(&files.upload).await?;
            workshop.carry_out(&order, Some(Box::new(move |out| oci::decompress(upload, out)))).await?
        }
        _ => workshop.carry_out(&order, None).await?,
    };
    workshop.keep(stage, space).await
}

/// A step that reads no variable stays cached when one changes.
fn without_env(context: &Context) -> Context {
    Context { env: BTreeMap::new(), ..context.clone() }
}

fn title(action: &Action) -> String {
    match action {
        Action::Run { command, .. } => format!("RUN {command}"),
        Action::Copy(files) => format!("COPY {} {}", files.source, files.destination),
        // The values may be secrets.
        Action::Env(pairs) => format!("ENV {}", Vec::from_iter(pairs.iter().map(|(name, _)| &**name)).join(" ")),
        Action::Workdir(path) => format!("WORKDIR {path}"),
        Action::User(user) => format!("USER {user}"),
    }
}

/// Fails on variables that no command could be started with.
pub(super) fn check_env(env: &BTreeMap<String, String>) -> Result<(), Error> {
    let is_wrong =
        |(name, value): &(&String, &String)| name.is_empty() || name.contains(['=', '\0']) || value.contains('\0');
    if let Some((name, _)) = env.iter().find(is_wrong) {
        return Err(Error::Build(format!("the variable {name:?} has no name, \"=\" in its name, or a NUL character")));
    }
    if env.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > MAX_ENV {
        return Err(Error::Build(format!("the variables take more than {MAX_ENV} bytes")));
    }
    Ok(())
}

/// The absolute path that `path` means in the folder `current`.
pub(super) fn resolve(current: &str, path: &str) -> String {
    let mut parts = Vec::new();
    for part in (if path.starts_with('/') { "" } else { current }).split('/').chain(path.split('/')) {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    format!("/{}", parts.join("/"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_relative_folder_builds_on_the_last_and_cannot_leave_the_root() {
        let resolved = ["c/", "/c", "../c/./d", "../../../..", ""].map(|path| resolve("/a/b", path));
        assert_eq!(resolved, ["/a/b/c", "/c", "/a/c/d", "/", "/a/b"]);
    }
}
