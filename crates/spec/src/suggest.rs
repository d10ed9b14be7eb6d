//! Finds the word that the user probably meant.

/// The candidate within a few typing mistakes of `written`, if any.
pub fn closest<'a>(written: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    if written.len() > 100 {
        return None;
    }
    let fold = |word: &str| word.trim().to_lowercase().replace('-', "_");
    let written = fold(written);
    let allowed = (written.chars().count() / 3).max(1);
    candidates
        .into_iter()
        .map(|candidate| (strsim::damerau_levenshtein(&written, &fold(candidate)), candidate))
        .filter(|(distance, _)| *distance <= allowed)
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, candidate)| candidate)
}

/// The fix that names the [`closest`] candidate.
pub fn did_you_mean<'a, T: AsRef<str> + ?Sized + 'a>(
    written: &str,
    candidates: impl IntoIterator<Item = &'a T>,
) -> Option<String> {
    closest(written, candidates.into_iter().map(T::as_ref)).map(|meant| format!("did you mean `{meant}`?"))
}

/// The fix for a word that is not among `candidates`.
pub(crate) fn fix_for(written: &str, candidates: &[&str]) -> String {
    did_you_mean(written, candidates).unwrap_or_else(|| format!("use one of: {}", candidates.join(", ")))
}
