"""Draw hero.png, the picture at the top of the README, from the example data."""

from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

import fieldfit as ff

DATA = Path(__file__).parents[2] / "workflows/data"

weather = pd.read_csv(DATA / "nyc_weather_2013.csv").dropna()
jfk = weather[(weather["airport"] == "JFK") & (weather["wind_speed_mph"] > 0)]
figure, axes = plt.subplots(
    1, 3, figsize=(12.5, 3.4), layout="constrained", width_ratios=(4.6, 5.4, 3.6)
)

noon = jfk[jfk["time"].str.contains("T17")]
ff.fit(noon, y="temperature_f", correlation_time=2).posterior(4000).plot(axes[0])
axes[0].set(xlabel="temperature at noon (°F)")

circle = {"wind_direction_deg": (0, 360)}
wind = ff.fit(jfk, y="wind_speed_mph", x="wind_direction_deg", periodic=circle, correlation_time=8)
wind.plot(axes[1])
axes[1].set(xlabel="wind direction (°)", ylabel="wind speed (mph)", ylim=(2, 33))

pixels = dict.fromkeys(["column", "row"], (-0.5, 47.5))
ff.fit(DATA / "photons.csv", y=list(pixels), counts="photons", bounds=pixels).plot(axes[2])
axes[2].set(xlabel="column of pixels", ylabel="row of pixels")

for ax, title in zip(axes, ["p(y)", "p(y | x)", "p(y₁, y₂)"], strict=True):
    ax.set_title(title, loc="left", size=11, weight="bold")
figure.savefig(Path(__file__).with_suffix(".png"), dpi=150, bbox_inches="tight")
