//! The parts of proto3's JSON mapping that serde does not derive.

use std::{fmt, marker::PhantomData, str::FromStr};

use serde::{Deserializer, Serializer, de};

/// Fields with their default value are left out.
pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Reads an integer, which may be written as a number or as a string.
pub(super) fn integer<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: TryFrom<i64> + FromStr,
{
    struct Integer<T>(PhantomData<T>);

    impl<T: TryFrom<i64> + FromStr> de::Visitor<'_> for Integer<T> {
        type Value = T;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            write!(f, "an integer that fits {}", std::any::type_name::<T>())
        }

        fn visit_i64<E: de::Error>(self, value: i64) -> Result<T, E> {
            T::try_from(value).map_err(|_| E::invalid_value(de::Unexpected::Signed(value), &self))
        }

        fn visit_u64<E: de::Error>(self, value: u64) -> Result<T, E> {
            match i64::try_from(value) {
                Ok(value) => self.visit_i64(value),
                Err(_) => Err(E::invalid_value(de::Unexpected::Unsigned(value), &self)),
            }
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
            text.parse().map_err(|_| E::invalid_value(de::Unexpected::Str(text), &self))
        }
    }

    deserializer.deserialize_any(Integer(PhantomData))
}

/// Writes a 64-bit integer as a string, since JavaScript's numbers cannot hold one.
pub(super) fn int64<S: Serializer>(value: &i64, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}

/// Bytes are written in standard base64, and read in either alphabet, padded or not.
pub(crate) mod base64_bytes {
    use base64::{
        Engine,
        engine::general_purpose::{STANDARD, STANDARD_NO_PAD, URL_SAFE_NO_PAD},
    };
    use bytes::Bytes;
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub(crate) fn serialize<S: Serializer>(bytes: &Bytes, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&STANDARD.encode(bytes))
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Bytes, D::Error> {
        let text = String::deserialize(deserializer)?;
        let text = text.trim_end_matches('=');
        let bytes = STANDARD_NO_PAD.decode(text).or_else(|_| URL_SAFE_NO_PAD.decode(text));
        bytes.map(Bytes::from).map_err(|error| de::Error::custom(format_args!("invalid base64: {error}")))
    }
}

/// Declares an enum that is written by name and read by name or number. Its first member is the default, and stands
/// for every value that this build does not know.
macro_rules! proto_enum {
    ($(#[$doc:meta])* $name:ident {
        $(#[$zero_doc:meta])* $zero:ident = $zero_text:literal,
        $($(#[$member_doc:meta])* $member:ident = $text:literal | $number:literal,)+
    }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize)]
        pub enum $name {
            $(#[$zero_doc])*
            #[default]
            #[serde(rename = $zero_text)]
            $zero,
            $($(#[$member_doc])* #[serde(rename = $text)] $member,)+
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let value = serde_json::Value::deserialize(deserializer)?;
                $(if value == $text || value == $number { return Ok(Self::$member); })+
                Ok(Self::$zero)
            }
        }
    };
}
pub(super) use proto_enum;
