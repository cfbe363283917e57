// Pan and zoom of a stage in a frame: by mouse, wheel or fingers.

const LEAST_ZOOM = 0.1;
const READABLE_ZOOM = 0.75;
const MOST_ZOOM = 4;
const BORDER = 20;
const SLOP = 4;

const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

class Camera {
  constructor(frame, stage) {
    Object.assign(this, { frame, stage, x: 0, y: 0, scale: 1, pointers: new Map(), dragged: false });
    frame.addEventListener(
      "wheel",
      event => {
        event.preventDefault();
        const pixels = event.deltaMode ? 30 : 1;
        if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) this.move(-event.deltaX * pixels, 0);
        else this.zoom(Math.exp(-event.deltaY * pixels * (event.ctrlKey ? 0.01 : 0.0015)), ...this.pointOf(event));
      },
      { passive: false },
    );
    frame.onpointerdown = event => {
      if (event.isPrimary) {
        this.pointers.clear();
        this.dragged = false;
      }
      if (!event.button) this.pointers.set(event.pointerId, this.pointOf(event));
    };
    frame.onpointermove = event => this.follow(event);
    frame.onpointerup = frame.onpointercancel = event => {
      this.pointers.delete(event.pointerId);
    };
  }

  pointOf(event) {
    const { left, top } = this.frame.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  }

  // What is under the pointers stays under them. One is captured only once it has moved, so that a click still works.
  follow(event) {
    const from = this.pointers.get(event.pointerId);
    const to = this.pointOf(event);
    const distance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);
    if (!from || !event.buttons) return;
    this.dragged ||= this.pointers.size > 1 || distance(from, to) > SLOP;
    if (!this.dragged) return;
    this.frame.setPointerCapture(event.pointerId);
    this.pointers.set(event.pointerId, to);
    const other = [...this.pointers.values()].find(point => point !== to);
    const share = other ? 0.5 : 1;
    this.move((to[0] - from[0]) * share, (to[1] - from[1]) * share);
    if (other)
      this.zoom(
        Math.max(distance(to, other), 1) / Math.max(distance(from, other), 1),
        (to[0] + other[0]) / 2,
        (to[1] + other[1]) / 2,
      );
  }

  move(x, y) {
    this.x += x;
    this.y += y;
    this.stage.style.transform = `translate(${this.x}px, ${this.y}px) scale(${this.scale})`;
  }

  zoom(factor, x = this.frame.clientWidth / 2, y = this.frame.clientHeight / 2) {
    factor =
      clamp(this.scale * factor, Math.min(LEAST_ZOOM, this.scaleFor(this.stage), this.scale), MOST_ZOOM) / this.scale;
    this.scale *= factor;
    this.move((this.x - x) * (factor - 1), (this.y - y) * (factor - 1));
  }

  // The largest at which all of an element shows.
  scaleFor({ offsetWidth, offsetHeight }) {
    const room = size => Math.max(size - 2 * BORDER, size / 2, 1);
    return Math.min(room(this.frame.clientWidth) / offsetWidth, room(this.frame.clientHeight) / offsetHeight);
  }

  // All of it, or its top if all would be smaller than `least`.
  fit(least = 0) {
    this.scale = clamp(this.scaleFor(this.stage), least, 1.25);
    this.x = (this.frame.clientWidth - this.stage.offsetWidth * this.scale) / 2;
    const spare = this.frame.clientHeight - this.stage.offsetHeight * this.scale;
    this.y = spare > 0 ? spare / 2 : BORDER;
    this.move(0, 0);
  }

  // In the middle, and large enough to read.
  centre(element) {
    this.zoom(Math.min(Math.max(this.scale, READABLE_ZOOM), this.scaleFor(element)) / this.scale);
    const own = element.getBoundingClientRect();
    const all = this.frame.getBoundingClientRect();
    this.move((all.left + all.right - own.left - own.right) / 2, (all.top + all.bottom - own.top - own.bottom) / 2);
  }

  // With as little movement as will do.
  keepInSight(element) {
    this.zoom(Math.min(1, this.scaleFor(element) / this.scale));
    const own = element.getBoundingClientRect();
    const all = this.frame.getBoundingClientRect();
    const shift = (low, high) =>
      own[low] < all[low] ? all[low] + 8 - own[low] : own[high] > all[high] ? all[high] - 8 - own[high] : 0;
    this.move(shift("left", "right"), shift("top", "bottom"));
  }
}
