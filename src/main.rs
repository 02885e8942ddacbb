fn main() -> std::process::ExitCode {
    imgmeta::main()
}
