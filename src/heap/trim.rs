//! Giving freed memory back to the system.

/// glibc keeps the pages of the largest program that each arena has served, so that a long search
/// would seem to grow.
pub(crate) fn release_free_pages() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        // SAFETY: this is its signature in glibc. It takes the arenas' locks, and moves no block.
        unsafe extern "C" {
            safe fn malloc_trim(pad_bytes: usize) -> std::ffi::c_int;
        }
        malloc_trim(0);
    }
}

#[cfg(all(test, target_os = "linux", target_env = "gnu"))]
mod tests {
    use std::fs::File;
    use std::os::unix::fs::FileExt;

    fn is_resident(address: usize) -> bool {
        let (mut entry, page) = ([0; 8], address / rustix::param::page_size());
        let pages = File::open("/proc/self/pagemap").unwrap();
        pages.read_exact_at(&mut entry, 8 * page as u64).unwrap();
        u64::from_ne_bytes(entry) >> 63 == 1
    }

    #[test]
    fn freed_blocks_between_live_ones_leave_resident_memory() {
        const BYTES: usize = 64 << 10;
        let pairs = (0..64).map(|_| (vec![1u8; BYTES], vec![1u8; BYTES]));
        let (freed, _live): (Vec<_>, Vec<_>) = std::hint::black_box(pairs.unzip());
        let middles: Vec<_> = freed.iter().map(|block| block.as_ptr().addr() + BYTES / 2).collect();
        let resident = || middles.iter().filter(|&&address| is_resident(address)).count();
        assert_eq!(resident(), middles.len());
        drop(freed);
        super::release_free_pages();
        assert!(resident() < middles.len() / 2);
    }
}
