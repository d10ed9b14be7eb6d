//! Which variables hold something that must not be shown.

/// Anywhere in a name, these mark a credential.
const PLAIN_SIGNS: [&str; 7] =
    ["SECRET", "SECRETS", "PASSWORD", "PASSWD", "PASSPHRASE", "APIKEY", "CREDENTIALS"];
/// These mark a credential when they are the name's last word.
const LAST_SIGNS: [&str; 6] = ["TOKEN", "PASS", "PAT", "PW", "PWD", "CREDENTIAL"];
/// With these, the value decides: `SORT_KEY=eval_loss` is none, and `OPENAI_KEY=sk-4Bf...` is one.
const WEAK_SIGNS: [&str; 4] = ["KEY", "AUTH", "TOKEN", "PAT"];
/// Words that mark a credential when they come before `KEY`.
const KINDS_OF_KEY: [&str; 7] = ["API", "ACCESS", "PRIVATE", "LICENSE", "ENCRYPTION", "SIGNING", "ACCOUNT"];
/// Not credentials before `TOKEN` or `PASS`: these mean a model's tokens, or passes over data.
const OF_TRAINING: [&str; 14] = [
    "EOS", "BOS", "PAD", "UNK", "MASK", "SEP", "CLS", "STOP", "MAX", "NUM", "PER", "FORWARD", "BACKWARD",
    "LOSS",
];
/// As a last word, these say where a credential is or what kind it is.
const ABOUT_ONE: [&str; 9] = ["FILE", "PATH", "DIR", "NAME", "URL", "URI", "MODE", "TYPE", "SOCK"];

fn looks_generated(value: &str) -> bool {
    let is_path = value.starts_with(['/', '~']) || (value.contains('/') && value.contains('.'));
    let is_mixed =
        value.contains(|letter: char| letter.is_ascii_digit()) && value.contains(char::is_alphabetic);
    !is_path && (value.len() >= 24 || (value.len() >= 12 && is_mixed))
}

fn is_credential(name: &str, value: &str) -> bool {
    let name = name.to_uppercase();
    let words: Vec<_> = name.split(['_', '-', '.']).rev().collect();
    let has = |kinds: &[&str]| words.iter().any(|word| kinds.contains(word));
    if has(&["WEBHOOK"]) && value.contains("://") {
        return true;
    }
    let is_of_training = words.get(1).is_some_and(|word| OF_TRAINING.contains(word))
        || (value.starts_with(['<', '[']) && value.ends_with(['>', ']']) && words[0] == "TOKEN");
    let is_last = LAST_SIGNS.contains(&words[0])
        || ["TOKEN", "SECRET", "PASSWORD"].iter().any(|end| name.ends_with(end));
    let is_named = has(&PLAIN_SIGNS)
        || (is_last && !is_of_training && name != "PWD")
        || (has(&["KEY"]) && has(&KINDS_OF_KEY))
        || (has(&WEAK_SIGNS) && looks_generated(value) && !is_of_training);
    let is_its_file = words[0] == "CREDENTIALS" && value.starts_with(['/', '~', '.']);
    is_named && !is_its_file && !ABOUT_ONE.contains(&words[0])
}

/// The value, if the name marks it as a credential, or else the password or token of a URL in it.
pub fn in_variable<'a>(name: &str, value: &'a str) -> Option<&'a str> {
    if is_credential(name, value) {
        return Some(value);
    }
    let login = value.split_once("://")?.1.split(['/', ' ']).next()?.rsplit_once('@')?.0;
    match login.split_once(':') {
        // `postgres:postgres` hides nothing.
        Some((user, password)) => (user != password).then_some(password),
        None => looks_generated(login).then_some(login),
    }
}

#[cfg(test)]
mod tests {
    use super::in_variable;

    #[test]
    fn credentials_are_told_from_settings_with_similar_names() {
        for name in [
            "HF_TOKEN",
            "WANDB_API_KEY",
            "AWS_SECRET_ACCESS_KEY",
            "PGPASSWORD",
            "db_pass",
            "GH_PAT",
            "DB_PW",
            "MASK_SERVICE_TOKEN",
        ] {
            assert_eq!(in_variable(name, "abcdefgh"), Some("abcdefgh"), "{name}");
        }
        for name in ["MAX_TOKENS", "TOKENIZERS_PARALLELISM", "EOS_TOKEN", "HF_TOKEN_PATH", "SORT_KEY", "PWD"]
        {
            assert_eq!(in_variable(name, "abcdefgh"), None, "{name}");
        }
        for setting in [
            "METRIC_KEY=val_top1",
            "S3_KEY=datasets/c4/train.jsonl",
            "SPECIAL_TOKEN=<|im_end|>",
            "PASS_AT_K=1,10,100",
            "TOKEN_BUDGET=1000000",
            "DB=postgres://postgres:postgres@db/x",
            "GOOGLE_APPLICATION_CREDENTIALS=/etc/sa.json",
            "REPO=ssh://git@host/a",
        ] {
            let (name, value) = setting.split_once('=').unwrap();
            assert_eq!(in_variable(name, value), None, "{setting}");
        }
        for (name, value) in [
            ("OPENAI_KEY", "sk-4Bf81Qz0aa"),
            ("HF_TOKEN_WRITE", "hf_4Bf81Qz0aa"),
            ("SLACK_WEBHOOK_URL", "https://a/b"),
        ] {
            assert_eq!(in_variable(name, value), Some(value));
        }
        assert_eq!(in_variable("GIT_URL", "https://ghp_4Bf81Qz0aa@host/a"), Some("ghp_4Bf81Qz0aa"));
        assert_eq!(in_variable("PIP_INDEX_URL", "https://me:p@ss@host:8/a@b"), Some("p@ss"));
        assert_eq!(in_variable("PIP_INDEX_URL", "https://host:8/a@b"), None);
    }
}
