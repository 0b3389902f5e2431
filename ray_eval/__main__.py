from ray_eval.cli.main import app

app(prog_name="ray-eval")
