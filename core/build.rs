//! Compiles the CUDA kernels for the host, for tests only. An ordinary build needs no C++ compiler.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "cuda-emulation")]
    {
        let source = "src/device/cuda/emulation/host.cpp";
        println!("cargo::rerun-if-changed={source}");
        println!("cargo::rerun-if-changed=src/device/cuda/kernels");
        cc::Build::new()
            .cpp(true)
            .cpp_link_stdlib(None)
            .std("c++17")
            .file(source)
            .opt_level(1)
            .debug(false)
            .flags(["-fno-exceptions", "-ffp-contract=off", "-Wno-unknown-pragmas"])
            .compile("host_kernels");
    }
}
