from selfcond.cli import program

program()
