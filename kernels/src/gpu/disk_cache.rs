//! Compiled kernels on disk. The cache only saves time: whatever goes wrong with it, the kernel
//! is compiled again.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

const MOST_ENTRIES: usize = 4096;

pub(super) struct DiskCache {
    folder: PathBuf,
}

impl DiskCache {
    pub fn of_user() -> Option<DiskCache> {
        let root = std::env::var_os("WARPFRAME_CACHE_DIR")
            .map(PathBuf::from)
            .or_else(|| Some(dirs::cache_dir()?.join("warpframe")))?;
        Some(DiskCache { folder: root.join("kernels") })
    }

    fn path(&self, key: &blake3::Hash) -> PathBuf {
        self.folder.join(key.to_hex().as_str())
    }

    /// An entry is a checksum of its key and code, then the code.
    pub fn load(&self, key: &blake3::Hash) -> Option<Vec<u8>> {
        let entry = fs::read(self.path(key)).ok()?;
        let (checksum, code) = entry.split_at_checked(blake3::OUT_LEN)?;
        (blake3::keyed_hash(key.as_bytes(), code) == *checksum).then(|| code.to_vec())
    }

    /// The entry is renamed into place, so concurrent writers and readers see only whole ones.
    pub fn store(&self, key: &blake3::Hash, code: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        let mut entry = tempfile::NamedTempFile::new_in(&self.folder)?;
        entry.write_all(blake3::keyed_hash(key.as_bytes(), code).as_bytes())?;
        entry.write_all(code)?;
        entry.persist(self.path(key))?;
        self.evict_beyond(MOST_ENTRIES)
    }

    fn evict_beyond(&self, most: usize) -> io::Result<()> {
        let mut entries: Vec<_> = fs::read_dir(&self.folder)?.flatten().collect();
        if entries.len() > most {
            entries.sort_by_cached_key(|entry| entry.metadata().and_then(|m| m.modified()).ok());
            for oldest in &entries[..entries.len() - most / 2] {
                fs::remove_file(oldest.path())?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cache() -> (tempfile::TempDir, DiskCache) {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("kernels");
        (root, DiskCache { folder })
    }

    #[test]
    fn a_damaged_entry_is_a_miss_and_can_be_replaced() {
        let (_root, cache) = cache();
        let key = blake3::hash(b"kernel");
        cache.store(&key, b"machine code").unwrap();
        let whole = fs::read(cache.path(&key)).unwrap();
        let mut flipped = whole.clone();
        flipped[40] ^= 1;
        for damaged in [&[][..], &whole[..10], &whole[..36], &flipped] {
            fs::write(cache.path(&key), damaged).unwrap();
            assert_eq!(cache.load(&key), None);
        }
        cache.store(&key, b"machine code").unwrap();
        assert_eq!(cache.load(&key).unwrap(), b"machine code");
    }

    #[test]
    fn an_entry_under_another_name_is_a_miss() {
        let (_root, cache) = cache();
        let (key, other) = (blake3::hash(b"one"), blake3::hash(b"two"));
        cache.store(&key, b"machine code").unwrap();
        fs::copy(cache.path(&key), cache.path(&other)).unwrap();
        assert_eq!(cache.load(&other), None);
    }

    #[test]
    fn readers_see_whole_entries_among_concurrent_writers() {
        let (_root, cache) = cache();
        let key = blake3::hash(b"kernel");
        std::thread::scope(|scope| {
            for writer in 0..4u8 {
                let (cache, key) = (&cache, &key);
                scope.spawn(move || {
                    for _ in 0..50 {
                        cache.store(key, &vec![writer; 100_000]).unwrap();
                        assert_eq!(cache.load(key).unwrap().len(), 100_000);
                    }
                });
            }
        });
        assert_eq!(fs::read_dir(&cache.folder).unwrap().count(), 1);
    }

    #[test]
    fn a_full_cache_is_halved() {
        let (_root, cache) = cache();
        for entry in 0..9u8 {
            cache.store(&blake3::hash(&[entry]), b"code").unwrap();
        }
        cache.evict_beyond(8).unwrap();
        assert_eq!(fs::read_dir(&cache.folder).unwrap().count(), 4);
    }
}
