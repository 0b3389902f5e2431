// Computes Student's t and the binomial, by the regularized incomplete beta function.

/** Uses Stirling's series, once the argument has been raised far enough for it. */
function logGamma(x) {
  if (x < 15) return logGamma(x + 1) - Math.log(x);
  const series = 1 / (12 * x) - 1 / (360 * x ** 3) + 1 / (1260 * x ** 5) - 1 / (1680 * x ** 7);
  return (x - 0.5) * Math.log(x) - x + Math.log(2 * Math.PI) / 2 + series;
}

/** Evaluates its continued fraction by Lentz's method, from the side on which that converges. */
function incompleteBeta(x, a, b) {
  if (x <= 0) return 0;
  if (x > (a + 1) / (a + b + 2)) return 1 - incompleteBeta(1 - x, b, a);
  let [fraction, c, d] = [1, 1, 0];
  for (let n = 1; n < 1e5; n++) {
    const m = n >> 1;
    const term = (x * (n % 2 ? -(a + m) * (a + b + m) : m * (b - m))) / ((a + n - 1) * (a + n));
    d = 1 / (1 + term * d || 1e-300);
    c = 1 + term / c || 1e-300;
    fraction *= c * d;
    if (Math.abs(c * d - 1) < 1e-15) break;
  }
  const logBeta = logGamma(a) + logGamma(b) - logGamma(a + b);
  return Math.exp(a * Math.log(x) + b * Math.log1p(-x) - logBeta) / (a * fraction);
}

/** Returns the probability of a t that is further from 0, on either side. */
export const tTails = (t, freedom) => incompleteBeta(freedom / (freedom + t * t), freedom / 2, 0.5);

/** Returns the t that a 95% interval reaches to. */
export function tCritical(freedom) {
  let [low, high] = [1, 1e4];
  for (let step = 0; step < 60; step++) {
    const middle = (low + high) / 2;
    if (tTails(middle, freedom) > 0.05) low = middle;
    else high = middle;
  }
  return low;
}

/** Returns the probability of at most this many heads in fair tosses. */
export const atMostHeads = (heads, tosses) =>
  heads < tosses ? incompleteBeta(0.5, tosses - heads, heads + 1) : 1;
