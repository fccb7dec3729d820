//! Hands a target to libFuzzer.

use std::{
    cell::Cell,
    env,
    ffi::{CString, c_char, c_int},
    fs,
    path::Path,
};

type Target = dyn Fn(&[u8]) -> bool;

thread_local!(static TARGET: Cell<Option<&'static Target>> = const { Cell::new(None) });

unsafe extern "C" {
    fn LLVMFuzzerRunDriver(
        count: *mut c_int,
        arguments: *mut *mut *const c_char,
        test: extern "C" fn(*const u8, usize) -> c_int,
    ) -> c_int;
}

/// A panic cannot leave this, and so aborts, which libFuzzer reports with the input.
extern "C" fn test(input: *const u8, len: usize) -> c_int {
    // SAFETY: libFuzzer passes a buffer of this length, which is not null and lasts for the call.
    TARGET.get().expect("a target is set")(unsafe { std::slice::from_raw_parts(input, len) });
    0
}

/// Adds the seeds to the folder `FUZZ_CORPUS`, and fuzzes with the flags in `FUZZ_FLAGS`. It ends the process.
pub(crate) fn run(seeds: &[Vec<u8>], target: &dyn Fn(&[u8]) -> bool) {
    let [corpus, flags] = ["FUZZ_CORPUS", "FUZZ_FLAGS"].map(|name| env::var(name).expect("scripts/fuzz sets it"));
    for (number, seed) in seeds.iter().enumerate() {
        fs::write(Path::new(&corpus).join(format!("seed-{number}")), seed).expect("the corpus can be written");
    }
    let words = ["fuzz", &corpus].into_iter().chain(flags.lines());
    let words: Vec<_> = words.map(|word| CString::new(word).expect("a variable has no NUL")).collect();
    let mut arguments: Vec<_> = words.iter().map(|word| word.as_ptr()).collect();
    // SAFETY: this function never returns, so the target and the arguments outlive their use.
    unsafe {
        TARGET.set(Some(std::mem::transmute::<&dyn Fn(&[u8]) -> bool, &'static Target>(target)));
        std::process::exit(LLVMFuzzerRunDriver(&mut (arguments.len() as c_int), &mut arguments.as_mut_ptr(), test));
    }
}
