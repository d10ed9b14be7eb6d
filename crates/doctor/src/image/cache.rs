//! `/etc/ld.so.cache`, as glibc's `ldconfig` writes it.

use super::elf::c_string;

const OLD_MAGIC: &[u8] = b"ld.so-1.7.0";
const NEW_MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const HEADER_BYTES: usize = 48;
const ENTRY_BYTES: usize = 24;

/// Each library's name and path, in the loader's order. A damaged cache gives what can be read of it.
pub fn entries(file: &[u8]) -> Vec<(&str, &str)> {
    let number =
        |bytes: &[u8], at: usize| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize);
    // Before glibc 2.32, a table in the old format comes first.
    let old_count = number(file, 12).filter(|_| file.starts_with(OLD_MAGIC));
    let old_bytes = old_count.map_or(0, |count| (16 + 12 * count).next_multiple_of(8));
    let Some(cache) = file.get(old_bytes..).filter(|cache| cache.starts_with(NEW_MAGIC)) else {
        return Vec::new();
    };
    let string = |at: usize| std::str::from_utf8(c_string(cache.get(at..)?, 4096)?).ok();
    let table = cache.get(HEADER_BYTES..).unwrap_or_default();
    let entries = table.chunks_exact(ENTRY_BYTES).take(number(cache, 20).unwrap_or(0));
    // The others are for processors with particular features.
    let general = entries.filter(|entry| entry[16..] == [0; 8]);
    general.filter_map(|entry| string(number(entry, 4)?).zip(string(number(entry, 8)?))).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn any_bytes_after_either_magic_are_safe(is_old: bool, rest in prop::collection::vec(0..40_u8, 0..300)) {
            let file = [if is_old { OLD_MAGIC } else { NEW_MAGIC }, &rest].concat();
            prop_assert!(entries(&file).len() <= rest.len() / ENTRY_BYTES);
        }
    }
}
