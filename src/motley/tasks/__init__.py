"""One module for each command. Each holds the function of its name, which `motley` exports."""
