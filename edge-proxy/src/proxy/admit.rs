//! Whom a request is for, and whether it may go there.

use std::sync::Arc;

use hotbed_protocol::{
    ErrorKind,
    api::API_KEY_HEADER,
    guest::ENVD_PORT,
    route::{Route, is_envds},
};
use http::Method;
use jiff::Timestamp;
use pingora_http::RequestHeader;

use super::{Edge, Guest};
use crate::{
    access,
    console::{self, Asset},
    failure::Failure,
    headers,
    measure::Kind,
    target::{self, Address, Called, Target},
};

pub(super) enum Admitted {
    Api,
    Preflight,
    Asset(&'static Asset),
    Guest(Guest),
    /// Plain TCP, for the sandbox's owner.
    Forward(Guest),
    Function(Called),
}

impl Edge {
    pub(super) async fn admit(&self, request: &mut RequestHeader, kind: &mut Kind) -> Result<Admitted, Failure> {
        if request.method == Method::CONNECT {
            return Err(Failure::new(405, "CONNECT is not served; for plain TCP, use `hotbed port-forward`"));
        }
        if headers::has_foreign_coding(&request.headers) {
            return Err(Failure::new(501, "the only Transfer-Encoding that is served is chunked"));
        }
        let target = match self.has_console && console::is_asked(request) {
            true => console::target(request)?,
            false => target::target(request)?,
        };
        *kind = target.kind();
        let (route, port, address) = match target {
            Target::Asset(asset) => return Ok(Admitted::Asset(asset)),
            Target::Api => return Ok(Admitted::Api),
            Target::Function(called) => return Ok(Admitted::Function(called)),
            Target::SomeEnvd | Target::Guest(_, ENVD_PORT, _) if target::is_preflight(request) => {
                return Ok(Admitted::Preflight);
            }
            Target::SomeEnvd => (Box::pin(self.signer(request)).await?, ENVD_PORT, Address::Signature),
            Target::Guest(id, port, address) => {
                (self.routes.find(&id).await.map_err(|error| Failure::reaching(&id, port, &error))?, port, address)
            }
            Target::Forward(id, port) => {
                Box::pin(self.routes.check_owner(&id, request.headers.get(API_KEY_HEADER))).await?;
                let route = self.routes.find(&id).await.map_err(|error| Failure::reaching(&id, port, &error))?;
                if is_envds(port) {
                    return Err(Failure::new(400, format!("port {port} is envd's, and cannot be forwarded")));
                }
                return Ok(Admitted::Forward(Guest { route, port, address: Address::Headers, pass: None }));
            }
        };
        let pass = match port {
            ENVD_PORT => match access::admit(request, &route, Timestamp::now()) {
                Ok(pass) => Some(pass),
                Err(failure) => return Err(Box::pin(self.unless_paused(&route, failure)).await),
            },
            _ if is_envds(port) => return Err(Failure::port_closed(&route.sandbox, port)),
            _ => match access::admit_traffic(request, &route) {
                Ok(()) => None,
                // A browser asks first, and never with a token. The question neither reaches the guest nor wakes it.
                Err(_) if target::is_preflight(request) => return Ok(Admitted::Preflight),
                Err(failure) => return Err(failure),
            },
        };
        Ok(Admitted::Guest(Guest { route, port, address, pass }))
    }

    /// Clients expect another reply to a wrong token if the sandbox is paused.
    async fn unless_paused(&self, route: &Route, failure: Failure) -> Failure {
        if failure.status != 401 || !(route.paused || route.auto_resume) {
            return failure;
        }
        match self.routes.refresh(&route.sandbox).await {
            Ok(route) if route.paused && route.auto_resume => {
                Failure::new(403, "the sandbox is paused, and only its access token or a valid signature wakes it")
            }
            Ok(route) if route.paused => Failure::not_found(route.sandbox.as_str()),
            _ => failure,
        }
    }

    async fn signer(&self, request: &RequestHeader) -> Result<Arc<Route>, Failure> {
        let url = access::signed_url(request)?.ok_or_else(|| {
            let ways = "sign it, send E2b-Sandbox-Id and E2b-Sandbox-Port, or use host routing: 49983-{id}.{domain}";
            Failure::new(400, format!("this URL names no sandbox; {ways}"))
        })?;
        self.routes.search(&url).await.map_err(|error| match error.kind {
            ErrorKind::NotFound => Failure::new(401, format!("invalid signature: {error}")),
            ErrorKind::Invalid | ErrorKind::Full => Failure::new(error.kind.status(), error.message),
            _ => Failure::new(502, format!("The sandbox cannot be reached: {error}")),
        })
    }
}
