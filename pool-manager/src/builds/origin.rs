//! What a build starts from: the client's words, read through the operator's settings.

use hotbed_protocol::{
    image::{Credentials, Reference},
    node::{BuildOrigin, ImageSource},
};

use super::images::StandIn;
use crate::{
    Manager,
    catalog::OPERATOR,
    error::{ApiError, Result},
    placement::Wanted,
    templates::Found,
};

#[derive(Clone)]
pub(super) enum Origin {
    Image(ImageSource),
    Template(Found),
}

impl Origin {
    pub(super) fn parent(&self) -> Option<&Found> {
        match self {
            Self::Image(_) => None,
            Self::Template(found) => Some(found),
        }
    }

    /// `user` is for an image that names none, and for a built-in template. The flags are for an image.
    pub(super) fn order(&self, user: &str, install_tools: bool, force: bool) -> BuildOrigin {
        match self {
            Self::Image(source) => {
                BuildOrigin::Image { source: source.clone(), user: user.into(), install_tools, force }
            }
            Self::Template(found) => BuildOrigin::Snapshot {
                id: (!matches!(found.wanted(), Wanted::Builtin(_))).then(|| found.build.snapshot.clone()),
                user: if found.template.is_builtin() { user.into() } else { found.build.default_user.clone() },
                workdir: found.build.default_workdir.clone(),
            },
        }
    }
}

impl Manager {
    pub(super) fn image_origin(&self, tenant: &str, image: &Reference, login: Option<&Credentials>) -> Result<Origin> {
        let unusable = |problem| ApiError::invalid(format!("builds.images has a stand-in for {image}, but {problem}"));
        let source = match self.builds.images.find(image).map_err(unusable)? {
            None => ImageSource::Registry {
                reference: image.clone(),
                credentials: login.cloned(),
                trusted: tenant == OPERATOR,
            },
            Some(StandIn::Image(reference)) => {
                // They were given for the registry that the client named.
                let credentials = login.filter(|_| reference.registry == image.registry).cloned();
                ImageSource::Registry { reference, credentials, trusted: true }
            }
            Some(StandIn::Path(path)) => ImageSource::Path(path.clone()),
            Some(StandIn::Template(name)) => {
                // The usual message may suggest another of the operator's names.
                let missing = |error: ApiError| match error.status.is_client_error() {
                    true => unusable(format!("that is the template {name:?}, which does not exist or is not ready")),
                    false => error,
                };
                return self.templates.shelf().find(OPERATOR, name).map(Origin::Template).map_err(missing);
            }
        };
        Ok(Origin::Image(source))
    }
}

pub(super) fn reference(field: &str, text: &str) -> Result<Reference> {
    text.trim().parse().map_err(|error| ApiError::invalid(format!("{field}: {error}")))
}
