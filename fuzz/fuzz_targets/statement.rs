#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    imgmeta::internals::check_statement(input);
});
