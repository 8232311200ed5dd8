from uctk.cli import main

main(prog_name="uctk")
