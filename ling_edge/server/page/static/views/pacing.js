// Limits how often the page is redrawn while a reply streams in.

const SHORTEST_PAUSE_MILLISECONDS = 30;
const PAUSE_PER_DRAWING_TIME = 10;

/**
 * Returns a function that asks for `draw` to be called soon. A drawing that took long is followed by a long pause, so
 * even an endless paragraph takes only a fixed share of the time that the model spends on it.
 */
export function paced(draw) {
  let pause = 0;
  let pending = false;
  return () => {
    if (pending) return;
    pending = true;
    setTimeout(() => {
      pending = false;
      const start = performance.now();
      draw();
      pause = Math.max(SHORTEST_PAUSE_MILLISECONDS, PAUSE_PER_DRAWING_TIME * (performance.now() - start));
    }, pause);
  };
}
