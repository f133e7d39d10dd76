"""Which operators each runtime takes, at which opsets and in which types. Each table is a module here."""
