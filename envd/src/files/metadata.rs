//! What an upload attaches to its files. It is kept in extended attributes, so it follows a rename.

use std::{collections::BTreeMap, fs::File, io, path::Path};

use http::HeaderMap;
use rustix::{
    fs::{XattrFlags, flistxattr, fremovexattr, fsetxattr, getxattr, listxattr},
    io::Errno,
};

use super::RestError;

const HEADER_PREFIX: &str = "x-metadata-";
const XATTR_PREFIX: &str = "user.e2b.";
/// The name of an attribute has 255 bytes at most.
const MAX_KEY_LEN: usize = 255 - XATTR_PREFIX.len();
const MAX_TOTAL_LEN: usize = 4096;

pub(crate) type Metadata = BTreeMap<String, String>;

pub(super) fn from_headers(headers: &HeaderMap) -> Result<Metadata, RestError> {
    let refuse = |message: String| Err(RestError::new(400, message));
    let mut metadata = Metadata::new();
    for (name, value) in headers {
        let Some(key) = name.as_str().strip_prefix(HEADER_PREFIX) else { continue };
        if !(1..=MAX_KEY_LEN).contains(&key.len()) {
            return refuse(format!("a metadata key has 1 to {MAX_KEY_LEN} bytes, not {}", key.len()));
        }
        match value.to_str() {
            Ok(value) if !value.contains('\t') => metadata.entry(key.to_owned()).or_insert_with(|| value.to_owned()),
            _ => return refuse(format!("the value of the metadata key {key:?} must be printable ASCII")),
        };
    }
    let total: usize = metadata.iter().map(|(key, value)| XATTR_PREFIX.len() + key.len() + value.len()).sum();
    if total > MAX_TOTAL_LEN {
        return refuse(format!("the metadata takes {total} bytes, and the limit is {MAX_TOTAL_LEN}"));
    }
    Ok(metadata)
}

pub(super) fn replace(file: &File, metadata: &Metadata) -> io::Result<()> {
    for key in keys(&sized(|buffer| flistxattr(file, buffer))) {
        match fremovexattr(file, format!("{XATTR_PREFIX}{key}")) {
            Ok(()) | Err(Errno::NODATA) => {}
            Err(error) => return Err(error.into()),
        }
    }
    for (key, value) in metadata {
        fsetxattr(file, format!("{XATTR_PREFIX}{key}"), value.as_bytes(), XattrFlags::empty())?;
    }
    Ok(())
}

pub(crate) fn read(path: &Path) -> Metadata {
    let value = |key: &str| sized(|buffer| getxattr(path, format!("{XATTR_PREFIX}{key}"), buffer));
    keys(&sized(|buffer| listxattr(path, buffer)))
        .map(|key| (key.to_owned(), String::from_utf8_lossy(&value(key)).into_owned()))
        .collect()
}

fn keys(names: &[u8]) -> impl Iterator<Item = &str> {
    names.split(|&byte| byte == 0).filter_map(|name| str::from_utf8(name).ok()?.strip_prefix(XATTR_PREFIX))
}

/// Tries a small buffer, then the most that Linux can give. A file system without attributes has none.
fn sized(call: impl Fn(&mut [u8]) -> Result<usize, Errno>) -> Vec<u8> {
    let attempt = |len| -> Result<_, Errno> {
        let mut buffer = vec![0; len];
        let len = call(&mut buffer)?;
        buffer.truncate(len);
        Ok(buffer)
    };
    attempt(256).or_else(|error| if error == Errno::RANGE { attempt(64 << 10) } else { Err(error) }).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(key: &str, value: &[u8]) -> Result<Metadata, RestError> {
        let name = http::HeaderName::try_from(format!("X-Metadata-{key}")).unwrap();
        from_headers(&HeaderMap::from_iter([(name, http::HeaderValue::from_bytes(value).unwrap())]))
    }

    #[test]
    fn keys_are_lowercased_and_limits_are_held() {
        assert_eq!(parse("Author", b"A B").unwrap(), Metadata::from([("author".into(), "A B".into())]));
        assert!(parse(&"k".repeat(246), b"").is_ok());
        for (key, value) in
            [("", &b"v"[..]), (&"k".repeat(247), b"v"), ("k", "é".as_bytes()), ("k", b"a\tb"), ("k", &[b'v'; 4096])]
        {
            assert_eq!(parse(key, value).unwrap_err().code, 400);
        }
    }
}
