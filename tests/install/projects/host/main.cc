void run_host();

int main() { run_host(); }
