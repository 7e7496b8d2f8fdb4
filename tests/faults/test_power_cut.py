def test_the_next_start_sweeps_what_is_ours_and_nothing_else(play):
    play("power_cut.power_cut")
