mod allocator;

fn main() -> std::process::ExitCode {
    allocator::configure_allocator();
    tagferry::cli::main()
}
