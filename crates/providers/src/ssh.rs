//! SSH logins, and the key files that they need.

use std::io;
use std::path::{Path, PathBuf};

use fabrun_host::openssh::Login;
use fabrun_host::{digest, private};
use fabrun_spec::{SshHostFields, SshKey};

/// OpenSSH reads keys only from files, so a key that the fleet's file holds is written to `key_folder`.
pub fn login(host: &SshHostFields, key_folder: &Path, is_confined: bool) -> io::Result<Login> {
    let jump = host.proxy_jump.as_ref().map(|jump| {
        io::Result::Ok(Box::new(Login {
            hostname: jump.hostname.clone(),
            port: jump.port,
            user: jump.user.clone(),
            identity_file: key_file(&jump.identity_file, &jump.ssh_key, key_folder)?,
            is_confined,
            ..Login::default()
        }))
    });
    Ok(Login {
        hostname: host.hostname.clone(),
        port: host.port,
        user: host.user.clone(),
        identity_file: key_file(&host.identity_file, &host.ssh_key, key_folder)?,
        jump: jump.transpose()?,
        host_key_alias: None,
        is_confined,
    })
}

pub fn key_file(
    named: &Option<String>,
    inline: &Option<SshKey>,
    folder: &Path,
) -> io::Result<Option<PathBuf>> {
    let Some(key) = inline else { return Ok(named.as_ref().map(PathBuf::from)) };
    // Given only a public key, OpenSSH looks for its private half in the agent.
    let content = format!("{}\n", key.private.as_ref().unwrap_or(&key.public).trim());
    let path = folder.join(&digest::of_bytes(content.as_bytes())[..16]);
    if std::fs::read(&path).is_ok_and(|stored| stored == content.as_bytes()) {
        return Ok(Some(path));
    }
    // Many hosts of a fleet ask for one key at once.
    static WRITING: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = WRITING.lock();
    private::create_folder(folder)?;
    private::write(&path, content.as_bytes())?;
    Ok(Some(path))
}
