//! Manifests, indexes and configurations, in OCI's forms and in Docker's.

use std::collections::{BTreeSet, HashMap};

use hotbed_protocol::image::is_hash;
use oci_spec::image::{Arch, Descriptor, Os};
use serde::{Deserialize, de::DeserializeOwned};
use sha2::{Digest, Sha256};

use super::{Config, Error, Layer, quote};

/// The size of a manifest, an index or a configuration.
pub(super) const MAX_DOCUMENT: u64 = 4 << 20;
const MAX_LAYERS: usize = 256;
const MAX_LAYER: u64 = 1 << 40;
/// The rank of an entry of an index that names no platform.
pub(super) const UNSTATED: u8 = 1;
const CONFIG_TYPES: [&str; 2] =
    ["application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json"];

const OTHER_PLATFORM: &str = "it has no image for linux/amd64";
const NO_IMAGE: &str = "it is not an image";

/// Whether an error means only that an entry of an index is not the one for us. Any other must not be passed over.
pub(super) fn is_mismatch(error: &Error) -> bool {
    matches!(error, Error::Refused(cause) if cause.starts_with(OTHER_PLATFORM) || cause.starts_with(NO_IMAGE))
}

pub(super) fn finish(hasher: Sha256) -> String {
    format!("sha256:{}", hex::encode(hasher.finalize()))
}

pub(super) fn digest_of(bytes: &[u8]) -> String {
    finish(Sha256::new_with_prefix(bytes))
}

fn is_digest(text: &str) -> bool {
    text.strip_prefix("sha256:").is_some_and(is_hash)
}

pub(super) fn parse<T: DeserializeOwned>(what: &str, text: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(text)
        .map_err(|error| Error::Refused(format!("its {what} is malformed: {}", quote(&error.to_string()))))
}

/// A blob that a manifest names.
#[derive(Debug, Clone, Default)]
pub(crate) struct Part {
    /// Its digest, or its path in an archive from `docker save`.
    pub(crate) name: String,
    pub(crate) size: u64,
    pub(crate) media_type: String,
    pub(crate) annotations: HashMap<String, String>,
}

impl Part {
    pub(super) fn new(descriptor: &Descriptor) -> Result<Self, Error> {
        let name = descriptor.digest().to_string();
        if !is_digest(&name) {
            return Err(Error::Refused(format!("only SHA-256 digests are supported, and not {}", quote(&name))));
        }
        let annotations = descriptor.annotations().clone().unwrap_or_default();
        Ok(Self { name, size: descriptor.size(), media_type: descriptor.media_type().to_string(), annotations })
    }

    pub(super) fn digest(&self) -> Option<&str> {
        is_digest(&self.name).then_some(&self.name)
    }
}

/// What a tag or a digest can name. Registries and tools disagree on media types, so its fields tell which it is.
pub(super) enum Document {
    Index(Vec<Descriptor>),
    Manifest { config: Part, layers: Vec<Part> },
}

impl Document {
    pub(super) fn parse(text: &[u8]) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Fields {
            manifests: Option<Vec<Descriptor>>,
            config: Option<Descriptor>,
            layers: Option<Vec<Descriptor>>,
        }

        match parse("manifest", text)? {
            Fields { manifests: Some(manifests), config: None, layers: None } => Ok(Self::Index(manifests)),
            Fields { manifests: None, config: Some(config), layers } => {
                let config = Part::new(&config)?;
                if !CONFIG_TYPES.contains(&config.media_type.as_str()) {
                    return Err(Error::Refused(format!("{NO_IMAGE} but a {}", quote(&config.media_type))));
                }
                Ok(Self::Manifest { config, layers: layers.iter().flatten().map(Part::new).collect::<Result<_, _>>()? })
            }
            _ => Err(Error::Refused("its manifest is neither an image's nor an index".into())),
        }
    }
}

/// How well an entry of an index suits us, the lowest best.
fn rank(entry: &Descriptor) -> Option<u8> {
    let is_attestation = entry.annotations().as_ref().is_some_and(|it| it.contains_key("vnd.docker.reference.type"));
    match entry.platform() {
        _ if is_attestation => None,
        // An index within the index, or an image whose configuration will tell.
        None => Some(UNSTATED),
        Some(platform) if (platform.os(), platform.architecture()) != (&Os::Linux, &Arch::Amd64) => None,
        Some(platform) => Some(match platform.variant().as_deref() {
            None | Some("" | "v1") => 0,
            Some("v2") => 2,
            Some("v3") => 3,
            Some(_) => 4,
        }),
    }
}

/// The entries of an index that may be for linux/amd64, with their ranks, the best first. There is at least one.
pub(super) fn candidates(entries: &[Descriptor]) -> Result<Vec<(u8, Part)>, Error> {
    let ranked = entries.iter().filter_map(|entry| Some((rank(entry)?, entry)));
    let mut found = ranked.map(|(rank, entry)| Ok((rank, Part::new(entry)?))).collect::<Result<Vec<_>, Error>>()?;
    found.sort_by_key(|(rank, _)| *rank);
    if found.is_empty() {
        let platforms = entries.iter().filter_map(|entry| entry.platform().as_ref()).map(|platform| {
            let variant = platform.variant().as_ref().map(|it| format!("/{it}")).unwrap_or_default();
            format!("{}/{}{variant}", platform.os(), platform.architecture())
        });
        return Err(other_platforms(platforms.filter(|name| name != "unknown/unknown").collect()));
    }
    Ok(found)
}

fn other_platforms(names: BTreeSet<String>) -> Error {
    Error::Refused(match Vec::from_iter(names).join(", ") {
        names if names.is_empty() => OTHER_PLATFORM.into(),
        names => format!("{OTHER_PLATFORM}, only for {}", quote(&names)),
    })
}

/// Reads the configuration of an image whose layers are `parts`.
pub(super) fn configuration(text: &[u8], parts: &[Part]) -> Result<(Config, Vec<Layer>), Error> {
    // Only what is used: tools fill the rest in ways that the specification does not allow.
    #[derive(Deserialize)]
    struct Fields {
        os: Option<String>,
        architecture: Option<String>,
        config: Option<Commands>,
        rootfs: RootFs,
    }
    #[derive(Default, Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Commands {
        env: Option<Vec<String>>,
        user: Option<String>,
        working_dir: Option<String>,
        /// Only functions need these two, so no other form of them refuses an image.
        #[serde(default)]
        entrypoint: serde_json::Value,
        #[serde(default)]
        cmd: serde_json::Value,
    }
    #[derive(Deserialize)]
    struct RootFs {
        diff_ids: Option<Vec<String>>,
    }

    let fields: Fields = parse("configuration", text)?;
    let given = |text: Option<String>| text.filter(|text| !text.is_empty());
    let (os, architecture) = (given(fields.os), given(fields.architecture));
    let platform = format!("{}/{}", os.as_deref().unwrap_or("linux"), architecture.as_deref().unwrap_or("amd64"));
    if platform != "linux/amd64" {
        return Err(other_platforms([platform].into()));
    }
    let diff_ids = fields.rootfs.diff_ids.unwrap_or_default();
    let problem = if parts.len() > MAX_LAYERS {
        format!("it has {} layers, and the most is {MAX_LAYERS}", parts.len())
    } else if diff_ids.len() != parts.len() {
        format!("its manifest has {} layers, but its configuration has {}", parts.len(), diff_ids.len())
    } else if !diff_ids.iter().all(|id| is_digest(id)) {
        "its configuration names a layer by what is not a SHA-256 digest".into()
    } else if parts.iter().any(|part| part.size > MAX_LAYER) {
        format!("one of its layers is over {} GiB", MAX_LAYER >> 30)
    } else if parts.iter().any(|part| part.media_type.ends_with("+encrypted")) {
        "its layers are encrypted, which is not supported".into()
    } else {
        let commands = fields.config.unwrap_or_default();
        let pairs = commands.env.iter().flatten().filter_map(|pair| pair.split_once('='));
        let env = pairs.filter(|(name, _)| !name.is_empty()).map(|(name, value)| (name.into(), value.into())).collect();
        let layers = diff_ids.into_iter().zip(parts).map(|(diff_id, part)| Layer { diff_id, size: part.size });
        let (user, workdir) = (given(commands.user), given(commands.working_dir));
        let (entrypoint, args) = (words(commands.entrypoint), words(commands.cmd));
        return Ok((Config { env, user, workdir, entrypoint, args }, layers.collect()));
    };
    Err(Error::Refused(problem))
}

fn words(list: serde_json::Value) -> Vec<String> {
    serde_json::from_value(list).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn fuzzed_oci_documents_are_refused_or_name_blobs_only_by_digest() {
        let blob = |kind: &str| json!({"mediaType": kind, "digest": digest_of(b""), "size": 1});
        let mut entry = blob("application/vnd.oci.image.manifest.v1+json");
        entry["platform"] = json!({"os": "linux", "architecture": "amd64", "variant": "v2"});
        let commands = json!({"Env": ["A=b"], "User": "1", "Cmd": ["sh"]});
        let seeds = [
            json!({"manifests": [entry]}),
            json!({"config": blob(CONFIG_TYPES[0]), "layers": [blob("application/vnd.oci.image.layer.v1.tar")]}),
            json!({"os": "linux", "config": commands, "rootfs": {"diff_ids": [digest_of(b"")]}}),
        ];
        hotbed_fuzz::fuzz(&seeds.map(|seed| seed.to_string()), |text| {
            let names = match Document::parse(text) {
                Ok(Document::Index(entries)) => {
                    candidates(&entries).map(|all| all.into_iter().map(|it| it.1.name).collect())
                }
                Ok(Document::Manifest { config, layers }) => {
                    Ok(layers.into_iter().chain([config]).map(|it| it.name).collect())
                }
                Err(_) => configuration(text, &[Part::default()])
                    .map(|(_, all)| all.into_iter().map(|it| it.diff_id).collect()),
            };
            names.inspect(|names: &Vec<String>| assert!(names.iter().all(|name| is_digest(name)))).is_ok()
        });
    }
}
