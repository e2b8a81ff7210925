"""Stock for flash sales and coupons."""
