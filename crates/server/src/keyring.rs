//! Encrypts what the database must not hold in the clear, with AES-256-GCM.
//!
//! A sealed value is `v1:<Base64 of nonce and ciphertext>:<key name>`. It is bound to the row that it
//! was sealed for, so it cannot be moved to another.

use std::path::Path;

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use fabrun_host::sealed::Key;
use fabrun_spec::ServerConfig;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The name of the key in the server's key file.
const OWN_KEY: &str = "";

/// The first key seals; each opens what it sealed.
#[derive(Clone)]
pub struct Keyring(std::sync::Arc<[(String, Key)]>);

impl Keyring {
    pub fn load(key_file: &Path, config: &ServerConfig) -> Result<Self> {
        let mut keys = Vec::new();
        for key in config.encryption.iter().flat_map(|encryption| &encryption.keys) {
            if let (Some(name), Some(secret)) = (&key.name, &key.secret) {
                let key = decode_key(&secret.0).with_context(|| format!("the key `{name}` in config.yml"))?;
                keys.push((name.clone(), key));
            }
        }
        if keys.is_empty() && !key_file.exists() {
            let mut secret = [0; 32];
            aws_lc_rs::rand::fill(&mut secret)?;
            fabrun_host::private::write_once(key_file, BASE64_STANDARD.encode(secret).as_bytes())
                .with_context(|| format!("cannot write {}", key_file.display()))?;
        }
        if key_file.exists() {
            let key =
                std::fs::read_to_string(key_file).map_err(Into::into).and_then(|text| decode_key(&text));
            keys.push((OWN_KEY.into(), key.with_context(|| key_file.display().to_string())?));
        }
        Ok(Self(keys.into()))
    }

    pub fn seal(&self, row: &str, value: &impl Serialize) -> Result<String> {
        let (name, key) = &self.0[0];
        Ok(format!("v1:{}:{name}", BASE64_STANDARD.encode(key.seal(row, serde_json::to_vec(value)?)?)))
    }

    pub fn open<T: DeserializeOwned>(&self, row: &str, sealed: &str) -> Result<T> {
        let (encoded, name) =
            sealed.strip_prefix("v1:").and_then(|rest| rest.split_once(':')).context("unknown format")?;
        let mut bytes = BASE64_STANDARD.decode(encoded)?;
        let found = self.0.iter().find(|(candidate, _)| candidate == name);
        let plain = found.and_then(|(_, key)| key.open(row, &mut bytes));
        let key = match name {
            OWN_KEY => "server/secrets.key".into(),
            _ => format!("the key `{name}` in config.yml"),
        };
        Ok(serde_json::from_slice(plain.with_context(|| format!("cannot decrypt {row}; restore {key}"))?)?)
    }
}

fn decode_key(text: &str) -> Result<Key> {
    let key = BASE64_STANDARD.decode(text.trim()).ok().and_then(|bytes| Key::new(&bytes));
    key.context("it is not 32 bytes in Base64, as `openssl rand -base64 32` makes")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_opens_only_in_its_row_and_survives_a_new_first_key() {
        let folder = tempfile::tempdir().unwrap();
        let key_file = folder.path().join("key");
        let sealed =
            Keyring::load(&key_file, &ServerConfig::default()).unwrap().seal("secret a", &"hunter2").unwrap();

        let key =
            serde_json::json!({"type": "aes", "name": "new", "secret": BASE64_STANDARD.encode([7; 32])});
        let config = serde_json::from_value(serde_json::json!({"encryption": {"keys": [key]}})).unwrap();
        let keyring = Keyring::load(&key_file, &config).unwrap();
        assert_eq!(keyring.open::<String>("secret a", &sealed).unwrap(), "hunter2");
        assert!(keyring.open::<String>("secret b", &sealed).is_err());
        assert!(keyring.seal("secret a", &"").unwrap().ends_with(":new"));
    }
}
