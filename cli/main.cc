#include "cli/cli.h"

int main(int argc, char** argv) { return lowtide::core::Main({argv + 1, argv + argc}); }
