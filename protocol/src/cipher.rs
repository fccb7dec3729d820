//! Authenticated encryption under keys that are derived from the cluster's `secret_key`.

use ring::{
    aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce},
    hkdf::{HKDF_SHA256, Salt},
};

use crate::{Secret, random_bytes};

const SALT: &[u8] = b"hotbed";

/// AES-256-GCM under the key for one thing. What was sealed for one thing does not open as another.
#[derive(Debug)]
pub struct Cipher(LessSafeKey);

impl Cipher {
    /// How many bytes sealing adds: the nonce in front, and the tag behind.
    pub const OVERHEAD: usize = NONCE_LEN + 16;

    /// Derives the key for what `label` names, with HKDF-SHA256.
    pub fn new(secret_key: &Secret, label: &str) -> Self {
        let (root, info) = (Salt::new(HKDF_SHA256, SALT).extract(secret_key.expose().as_bytes()), [label.as_bytes()]);
        Self(LessSafeKey::new(root.expand(&info, &AES_256_GCM).expect("a key is shorter than HKDF's limit").into()))
    }

    /// Encrypts under a random nonce.
    pub fn seal(&self, plain: &[u8]) -> Vec<u8> {
        let nonce = random_bytes::<NONCE_LEN>();
        let mut sealed = [&nonce, plain].concat();
        let (nonce, text) = (Nonce::assume_unique_for_key(nonce), &mut sealed[NONCE_LEN..]);
        let tag = self.0.seal_in_place_separate_tag(nonce, Aad::empty(), text).expect("it is shorter than 64 GiB");
        sealed.extend(tag.as_ref());
        sealed
    }

    /// Gives nothing if the bytes were changed, or sealed under another key.
    pub fn open(&self, sealed: &[u8]) -> Option<Vec<u8>> {
        let (nonce, text) = sealed.split_first_chunk::<NONCE_LEN>()?;
        let mut plain = text.to_vec();
        let len = self.0.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), &mut plain).ok()?.len();
        plain.truncate(len);
        Some(plain)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_key_and_label_open_what_is_unchanged() {
        let key = Secret::random();
        let sealed = Cipher::new(&key, "a").seal(b"plain");
        assert_eq!(sealed.len(), 5 + Cipher::OVERHEAD);
        assert_ne!(sealed, Cipher::new(&key, "a").seal(b"plain"));
        assert_eq!(Cipher::new(&key, "a").open(&sealed).unwrap(), b"plain");
        assert_eq!(Cipher::new(&key, "b").open(&sealed), None);
        assert_eq!(Cipher::new(&Secret::random(), "a").open(&sealed), None);
        for at in 0..sealed.len() {
            let mut changed = sealed.clone();
            changed[at] ^= 1;
            assert_eq!(Cipher::new(&key, "a").open(&changed), None);
            assert_eq!(Cipher::new(&key, "a").open(&sealed[..at]), None);
        }
    }
}
